"""Launching a kernel, on a card or in the interpreter, and keeping its loads in flight."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from modeling.ops.dispatch import DoesNotFitError, current_backend

Ref: TypeAlias = Any  # to global or shared memory
Index: TypeAlias = Any  # a whole number, traced or not
T = TypeVar("T")

MIN_BLOCKS = 128  # the power of two that nearly fills an H100's multiprocessors
MAX_SHARED_BYTES = 223 * 1024  # a block may have 227 KB, and barriers and reductions need some


def launch(
    body: Callable[..., None],
    name: str,
    grid: Mapping[str, int],
    outputs: Any,
    scratch: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Make a kernel of `body`, in which each block is one warpgroup.

    `body` gets the inputs, the outputs, and the scratch by name. Raises `DoesNotFitError` if the
    scratch needs more shared memory than a block has.
    """
    if shared_bytes(scratch) > MAX_SHARED_BYTES:
        raise DoesNotFitError(name)
    if current_backend().interpret and jax.sharding.get_abstract_mesh().size > 1:
        _patch_interpreter()
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch or {},
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        # The kernels state their layouts, which Mosaic's inference cannot always solve for.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams() if current_backend().interpret else None,
    )


def shared_bytes(scratch: Any) -> int:
    """The size of the buffers in `scratch`, without its barriers."""
    buffers = (buffer for buffer in jax.tree.leaves(scratch) if hasattr(buffer, "dtype"))
    return sum(math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers)


@cache
def _patch_interpreter() -> None:
    """Make the interpreter wait for all devices at the end of a block or a kernel.

    JAX resets and inspects every device's state as soon as the first one gets there.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    def synchronize(callback: Callable[..., Any]) -> Callable[..., Any]:
        def when_all_have_ended(token: Any) -> Any:
            barrier = gpu_callbacks._get_shared_memory().barrier  # noqa: SLF001
            barrier.wait()
            callback(token=token)
            barrier.wait()
            return token

        return when_all_have_ended

    for name in ("cluster_finished", "_assert_no_barriers_allocated"):
        setattr(gpu_callbacks, name, synchronize(getattr(gpu_callbacks, name)))


def prefetch(steps: Index, barriers: Ref, fetch: Callable[[Index, Index], None]) -> None:
    """Start the first loads of `pipelined`."""

    @pl.loop(0, jnp.minimum(barriers.shape[0], steps))
    def _(step: Index) -> None:
        fetch(step, step)


def pipelined(
    steps: Index,
    barriers: Ref,
    fetch: Callable[[Index, Index], None],
    consume: Callable[[Index, Index, T], T],
    carry: T,
    lag: int = 1,
) -> T:
    """Run `consume(step, slot, carry)` on what `fetch(step, slot)` loads, a slot for each barrier.

    A slot is filled again `lag` steps after its use. With 1, a step may leave its products running.
    """
    stages = barriers.shape[0]

    def advance(step: Index, carry: T) -> T:
        slot = jax.lax.rem(step, stages)
        next_step = step + stages - lag
        plgpu.barrier_wait(barriers.at[slot])
        carry = consume(step, slot, carry)

        @pl.when((step >= lag) & (next_step < steps))
        def _() -> None:
            fetch(next_step, jax.lax.rem(next_step, stages))

        return carry

    return jax.lax.fori_loop(0, steps, advance, carry)


def array_of(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    """The type of a kernel's output."""
    return jax.ShapeDtypeStruct(shape, dtype)


def round_up(size: int, step: int) -> int:
    return size + -size % step


def pad_to(array: Array, *sizes: int, value: float = 0) -> Array:
    """Pad the last axes of `array` at their ends, to `sizes`."""
    shape = (*array.shape[: -len(sizes)], *sizes)
    widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
    return array if shape == array.shape else jnp.pad(array, widths, constant_values=value)
