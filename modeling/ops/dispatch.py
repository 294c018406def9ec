"""How an operation chooses between its plain definition and a GPU kernel."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """What a program is traced for."""

    platform: str
    kernels: frozenset[str] = frozenset()  # the names of the GPU kernels that may run
    interpret: bool = False  # run them on the CPU, in Pallas's interpreter
    fused_attention: str | None = None  # an implementation of `jax.nn.dot_product_attention`
    tf32: bool = False  # float32 products may round their operands to 10 bits
    # The same as `fused_attention` for a pass with no KV cache, which may be differentiated.
    cacheless_attention: str | None = None
    rounds_adapters: bool = False  # a LoRA's factors are multiplied in their matrix's dtype


class Kernel(NamedTuple):
    """A GPU kernel that can stand in for an operation."""

    run: Callable[..., Any]
    # Given `run`'s arguments, the name under which such a call is checked. None if it does not fit.
    variant: Callable[..., str | None]


class KernelCall(NamedTuple):
    """A call of an operation that a kernel fits."""

    operation: Callable[..., Any]
    variant: str
    operands: tuple[Any, ...]  # trees of `jax.ShapeDtypeStruct`
    static: dict[str, Any]


@dataclass(eq=False)  # each equals only itself, so no trace from before it is reused
class _Recording:
    calls: list[KernelCall]


class DoesNotFitError(Exception):
    """Raised while a kernel is traced, if this call needs more than a block may have."""


# JAX's caches of traces are keyed on these.
_backend = jax.make_user_context(None)
_recording = jax.make_user_context(None)
_is_strict = jax.make_user_context(False)

_warned_variants: set[str] = set()


@contextmanager
def using(backend: Backend | None) -> Iterator[None]:
    """Trace the operations inside it for `backend`."""
    with _backend(backend):
        yield


def current_backend() -> Backend:
    """The backend of the innermost `using`, or JAX's default platform with no kernels."""
    return _backend.value or Backend(jax.default_backend())


@contextmanager
def recording_calls() -> Iterator[list[KernelCall]]:
    """Collect the calls traced inside it that a kernel fits, whether or not it is allowed.

    They all take the plain path, so the calls that a plain definition makes are collected too.
    """
    recording = _Recording([])
    with _recording(recording):
        yield recording.calls


@contextmanager
def requiring_kernels() -> Iterator[None]:
    """Make a kernel that cannot be lowered raise its error, rather than be replaced."""
    with _is_strict(True):
        yield


def operation(plain: Callable[P, T]) -> Callable[P, T]:
    """Let the `Kernel` of the same name in `gpu/` stand in for `plain`, where it is allowed to.

    Positional arguments are trees of arrays, and keywords are static.
    """
    module = plain.__module__.replace(".ops.", ".ops.gpu.")

    @cache  # so that layers of one shape are traced once
    def differentiable_kernel(kernel: Kernel, **static: Any) -> Callable[..., T]:
        return with_derivatives(partial(kernel.run, **static), partial(plain, **static))

    @cache  # so that a shape is tried once for each backend
    def can_lower(
        backend: Backend, call: Callable[..., T], variant: str, structure: Any, *leaves: Any
    ) -> bool:
        return _can_lower(call, variant, jax.tree.unflatten(structure, leaves))

    @wraps(plain)
    def run(*operands: P.args, **static: P.kwargs) -> T:
        backend = current_backend()
        recording = _recording.value
        if not (backend.kernels or recording) or not is_whole(operands) or is_on_host(operands):
            return plain(*operands, **static)
        kernel = getattr(import_module(module), plain.__name__)  # Pallas is slow to import
        variant = kernel.variant(*operands, **static)
        if recording and variant:
            recording.calls.append(KernelCall(run, variant, _shapes_of(operands), static))
        elif variant in backend.kernels:
            call = differentiable_kernel(kernel, **static)  # type: ignore[arg-type]
            leaves, structure = jax.tree.flatten(_shapes_of(operands))
            skips_check = backend.interpret or _is_strict.value
            if skips_check or can_lower(backend, call, variant, structure, *leaves):
                with suppress(DoesNotFitError):
                    return call(*operands)
        return plain(*operands, **static)

    return run


def _can_lower(call: Any, variant: str, shapes: tuple[Any, ...]) -> bool:
    """Whether a jitted kernel can be lowered for a card. A variant's first failure is logged.

    JAX lowers a program only when all of it is traced, which is too late to choose another path.
    The program reuses this trace, and nothing is compiled here.
    """
    try:
        call.trace(*shapes).lower(lowering_platforms=("cuda",))
    except DoesNotFitError:
        return False
    except Exception as error:  # Mosaic raises errors of many kinds
        if variant not in _warned_variants:
            _warned_variants.add(variant)
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            sizes = [leaf.shape for leaf in jax.tree.leaves(shapes)]
            message = "The kernel %s cannot be lowered for %s, so XLA takes such calls (%s)"
            log.warning(message, variant, sizes, reason)
        return False
    return True


def with_derivatives(kernel: Callable[..., T], plain: Callable[..., T]) -> Callable[..., T]:
    """A jitted function that computes `kernel` and has the derivatives of `plain`."""
    # The kernel runs outside the rule, since JAX cannot update an array in place inside one.
    attach = jax.custom_jvp(lambda result, operands: result)

    @partial(attach.defjvp, symbolic_zeros=True)
    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        _, operands = primals
        _, operand_tangents = tangents
        leaves, structure = jax.tree.flatten(operands)
        nonzero_tangents = {
            index: tangent
            for index, tangent in enumerate(jax.tree.leaves(operand_tangents))
            if not isinstance(tangent, SymbolicZero)
        }
        varying_leaves = {index: leaves[index] for index in nonzero_tangents}

        def run_plain(varying: dict[int, jax.Array]) -> T:
            all_leaves = [varying.get(index, leaf) for index, leaf in enumerate(leaves)]
            return plain(*jax.tree.unflatten(structure, all_leaves))

        return jax.jvp(run_plain, (varying_leaves,), (nonzero_tangents,))

    return jax.jit(lambda *operands: attach(kernel(*jax.lax.stop_gradient(operands)), operands))


def _shapes_of(operands: Any) -> Any:
    types = jax.tree.map(jax.typeof, operands)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), types)


def is_whole(operands: Any) -> bool:
    """Whether no operand is sharded, or the call is inside `shard_map`.

    The compiler cannot split a foreign call, so it would gather a sharded operand for one.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands))
    return all(mesh.size <= 1 or mesh.are_all_axes_manual for mesh in meshes)


def is_on_host(operands: Any) -> bool:
    """Whether any operand has been offloaded to the host's memory."""
    spaces = (jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(operands))
    return jax.memory.Space.Host in spaces
