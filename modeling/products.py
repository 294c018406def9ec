"""The one product that every matrix goes through: codes, adapters and kernels plug in here."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from modeling import native
from modeling.adapters import Adapted
from modeling.quantized import Quantized, as_floats

Stored: TypeAlias = Float[Array, "*E O I"] | Quantized
Matrix: TypeAlias = Stored | Adapted
Rows: TypeAlias = Float[Array, "*tiles R I"]
Owners: TypeAlias = Int[Array, " tiles"] | None

# GPUs would otherwise round float32 operands to 10 bits.
EXACT = jax.lax.Precision.HIGHEST
# Tiles that run together in XLA each get a copy of their matrix. This many weights bounds those.
MAX_GATHERED_WEIGHTS = 2**27
# XLA's CPU product repacks a whole cache unless one side is a vector. For so few rows, reading the
# cache once for each is quicker.
MAX_VECTOR_ROWS = 4


def product(
    x: Float[Array, "*rows I"], weight: Matrix, owners: Owners = None
) -> Float[Array, "*rows O"]:
    """`x @ weight.T`, with operands in the weight's dtype and sums in float32.

    With `owners`, `weight` is a stack, and each tile `x[t]` meets its matrix `owners[t]` alone.
    """
    if isinstance(weight, Adapted):
        change = product(product(x, weight.down, owners), weight.up, owners)
        return product(x, weight.base, owners) + change
    rows = x.reshape(-1, x.shape[-1]) if owners is None else x
    multiply = _by_kernel if native.suits(rows, weight) and not _is_on_host(weight) else _by_xla
    return multiply(rows, weight, owners).reshape(*x.shape[:-1], -1)


def cache_product(
    rows: Float[Array, "B KV R X"],
    cache: Float[Array, "B KV S D"],
    filled: Int[Array, " B"] | None,
    *,
    mixes: bool = False,
) -> Float[Array, "B KV R Y"]:
    """The product whose matrix is a cache: `rows @ cache.T` or, if it `mixes`, `rows @ cache`.

    Entries past `filled` may be skipped, so the caller masks their scores and gives them no share.
    """
    if filled is not None and native.suits_cache(rows, cache):
        return _cache_by_kernel[mixes](rows, cache, filled)
    return _cache_by_xla(rows, cache, filled, mixes)


def look_up(table: Matrix, ids: Int[Array, "*rows"]) -> Float[Array, "*rows I"]:
    if isinstance(table, Adapted):
        return look_up(table.base, ids) + product(table.up[ids], table.down.T)
    if isinstance(table, Quantized):
        return as_floats(table.rows(ids.reshape(-1))).reshape(*ids.shape, -1)
    return table[ids].astype(jnp.float32)


@jax.jit  # so that layers of one shape are traced once
def _by_xla(rows: Rows, weight: Stored, owners: Owners) -> Float[Array, "*tiles R O"]:
    if owners is None:
        return _contract(rows, weight)
    if _is_on_host(weight):

        def run(tile: tuple[Rows, Int[Array, ""]]) -> Array:
            # Only the chosen matrix crosses to the device, and XLA can move a slice but no gather.
            own = jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, tile[1], 0, False), weight)
            return _contract(tile[0], jax.device_put(own, jax.memory.Space.Device))

        return jax.lax.map(run, (rows, owners))
    together = max(MAX_GATHERED_WEIGHTS // (weight.shape[-2] * weight.shape[-1]), 1)
    if len(rows) <= together:
        return _contract(rows, weight[owners])
    # Without the checkpoint, a gradient would keep every tile's copy.
    run_one = jax.checkpoint(lambda tile: _contract(tile[0], weight[tile[1]]))
    return jax.lax.map(run_one, (rows, owners), batch_size=together)


def _contract(rows: Rows, weight: Stored) -> Float[Array, "*tiles R O"]:
    matrix = weight.expanded() if isinstance(weight, Quantized) else weight
    contract = partial(
        jnp.einsum, "...ri,...oi->...ro", precision=EXACT, preferred_element_type=jnp.float32
    )
    rows = rows.astype(matrix.dtype)
    if rows.shape[-2] > 1 or matrix.dtype == jnp.float32:
        return contract(rows, matrix)

    def doubled(rows: Rows, matrix: Array) -> Array:
        # For a single row XLA's CPU backend first copies the whole weight to float32.
        return contract(jnp.concatenate([rows, rows], axis=-2), matrix)[..., :1, :]

    return jax.lax.platform_dependent(rows, matrix, cpu=doubled, default=contract)


def _cache_by_xla(
    rows: Float[Array, "B KV R X"], cache: Float[Array, "B KV S D"], _: Any, mixes: bool
) -> Float[Array, "B KV R Y"]:
    spec = "bkrs,bksd->bkrd" if mixes else "bkrd,bksd->bkrs"
    contract = partial(jnp.einsum, spec, precision=EXACT, preferred_element_type=jnp.float32)
    rows = rows.astype(cache.dtype)
    if not 1 < rows.shape[2] <= MAX_VECTOR_ROWS:
        return contract(rows, cache)

    def row_by_row(rows: Array, cache: Array) -> Array:
        each = jnp.split(rows, rows.shape[2], axis=2)
        return jnp.concatenate([contract(row, cache) for row in each], axis=2)

    return jax.lax.platform_dependent(rows, cache, cpu=row_by_row, default=contract)


def _with_kernel(
    kernel: Callable[..., Array], by_xla: Callable[..., Array]
) -> Callable[..., Array]:
    """`kernel` on a CPU, and `by_xla` on other devices and for derivatives."""

    @jax.custom_jvp
    def multiply(*operands: Any) -> Array:
        return jax.lax.platform_dependent(*operands, cpu=kernel, default=by_xla)

    @partial(multiply.defjvp, symbolic_zeros=True)
    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        leaves, structure = jax.tree.flatten(primals)
        moving = {
            index: tangent
            for index, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero)
        }

        def of_moving(values: dict[int, Array]) -> Array:
            own = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
            return by_xla(*jax.tree.unflatten(structure, own))

        return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))

    return jax.jit(multiply)


_by_kernel = _with_kernel(native.product, _by_xla)
_cache_by_kernel = {
    mixes: _with_kernel(
        partial(native.cache_product, mixes=mixes), partial(_cache_by_xla, mixes=mixes)
    )
    for mixes in (False, True)
}


def _is_on_host(weight: Stored) -> bool:
    return jax.typeof(jax.tree.leaves(weight)[0]).memory_space == jax.memory.Space.Host
