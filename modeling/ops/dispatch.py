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


class Kernel(NamedTuple):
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
    """A kernel found, while it was traced, that this call needs more than a block may have."""


# JAX's caches of traces are keyed on these.
_chosen = jax.make_user_context(None)
_recording = jax.make_user_context(None)
_is_strict = jax.make_user_context(False)

_warned_variants: set[str] = set()


@contextmanager
def using(backend: Backend | None) -> Iterator[None]:
    with _chosen(backend):
        yield


def current_backend() -> Backend:
    return _chosen.value or Backend(jax.default_backend())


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
    """Inside it, a kernel that cannot be lowered raises its error and is not replaced."""
    with _is_strict(True):
        yield


def operation(plain: Callable[P, T]) -> Callable[P, T]:
    """Let the `Kernel` of the same name in `gpu/` stand in for `plain`, where it is allowed to.

    Positional arguments are trees of arrays, and keywords are static.
    """
    module = plain.__module__.replace(".ops.", ".ops.gpu.")

    @cache  # so that layers of one shape are traced once
    def differentiable(kernel: Kernel, **static: Any) -> Callable[..., T]:
        return with_derivatives(partial(kernel.run, **static), partial(plain, **static))

    @cache  # so that a shape is tried once for each backend
    def lowers(
        backend: Backend, call: Callable[..., T], variant: str, structure: Any, *leaves: Any
    ) -> bool:
        return _lowers(call, variant, jax.tree.unflatten(structure, leaves))

    @wraps(plain)
    def run(*operands: P.args, **static: P.kwargs) -> T:
        backend, recording = current_backend(), _recording.value
        if not (backend.kernels or recording) or not is_whole(operands) or is_on_host(operands):
            return plain(*operands, **static)
        kernel = getattr(import_module(module), plain.__name__)  # Pallas is slow to import
        variant = kernel.variant(*operands, **static)
        if recording and variant:
            recording.calls.append(KernelCall(run, variant, _shapes_of(operands), static))
        elif variant in backend.kernels:
            call = differentiable(kernel, **static)  # type: ignore[arg-type]
            leaves, structure = jax.tree.flatten(_shapes_of(operands))
            is_trusted = backend.interpret or _is_strict.value
            if is_trusted or lowers(backend, call, variant, structure, *leaves):
                with suppress(DoesNotFitError):
                    return call(*operands)
        return plain(*operands, **static)

    return run


def _lowers(call: Any, variant: str, shapes: tuple[Any, ...]) -> bool:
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
    """`kernel`, with the derivatives of `plain`."""
    # The kernel runs outside the rule, since JAX cannot update an array in place inside one.
    attach = jax.custom_jvp(lambda result, operands: result)

    @partial(attach.defjvp, symbolic_zeros=True)
    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        leaves, structure = jax.tree.flatten(primals[1])
        moving = {
            index: tangent
            for index, tangent in enumerate(jax.tree.leaves(tangents[1]))
            if not isinstance(tangent, SymbolicZero)
        }

        def of_moving(values: dict[int, jax.Array]) -> T:
            own = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
            return plain(*jax.tree.unflatten(structure, own))

        return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))

    return jax.jit(lambda *operands: attach(kernel(*jax.lax.stop_gradient(operands)), operands))


def _shapes_of(operands: Any) -> Any:
    types = jax.tree.map(jax.typeof, operands)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), types)


def is_whole(operands: Any) -> bool:
    """The compiler cannot split a foreign call, so it would gather a sharded operand for one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands))
    return all(mesh.size <= 1 or mesh.are_all_axes_manual for mesh in meshes)


def is_on_host(operands: Any) -> bool:
    spaces = (jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(operands))
    return jax.memory.Space.Host in spaces
