"""The one product that every matrix goes through: codes, adapters and kernels plug in here."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling.adapters import Adapted
from modeling.ops import cpu
from modeling.ops.dispatch import current_backend, is_on_host, is_whole, with_derivatives
from modeling.ops.mixed_precision import ROWS_BY_MATRIX, rows_in_float32, with_bfloat16_derivatives
from modeling.quantized import Quantized, as_floats

Stored: TypeAlias = Float[Array, "*E O I"] | Quantized
Matrix: TypeAlias = Stored | Adapted
Rows: TypeAlias = Float[Array, "*tiles R I"]
ExpertIds: TypeAlias = Int[Array, " tiles"] | None

# GPUs would otherwise round float32 operands to 10 bits.
EXACT = jax.lax.Precision.HIGHEST
# Tiles that run together in XLA each get a copy of their matrix. This many weights bounds those.
MAX_GATHERED_WEIGHTS = 2**27
# XLA's CPU product repacks a whole cache unless one side is a vector. For so few rows, reading the
# cache once for each is quicker.
MAX_VECTOR_ROWS = 4


def precision() -> jax.lax.Precision:
    """The precision of float32 products and convolutions."""
    return jax.lax.Precision.HIGH if current_backend().tf32 else EXACT


def matmul(
    x: Float[Array, "*rows I"], weight: Matrix, expert_ids: ExpertIds = None
) -> Float[Array, "*rows O"]:
    """`x @ weight.T`, with operands in the weight's dtype and sums in float32.

    If `weight` is a stack, tile `x[t]` meets matrix `expert_ids[t]` alone, or else matrix `t`.
    """
    if isinstance(weight, Adapted):
        down, up = _factors(weight)
        change = matmul(matmul(x, down, expert_ids), up, expert_ids)
        return matmul(x, weight.base, expert_ids) + change
    if expert_ids is None and len(weight.shape) > 2:
        return _contract(x, weight)
    rows = x.reshape(-1, x.shape[-1]) if expert_ids is None else x
    multiply = _by_kernel if cpu.suits(rows, weight) and not is_on_host(weight) else _by_xla
    return multiply(rows, weight, expert_ids).reshape(*x.shape[:-1], -1)


def _factors(weight: Adapted) -> tuple[Float[Array, "*E rank I"], Float[Array, "*E O rank"]]:
    """An adapter's `down` and `up`, in the dtype in which they are multiplied."""
    if not current_backend().rounds_adapters:
        return weight.down, weight.up
    return weight.down.astype(weight.base.dtype), weight.up.astype(weight.base.dtype)


def row_block(outputs: int) -> int:
    """The size of the blocks of rows that `matmul_rows` reads whole."""
    return math.gcd(outputs, 256)


def matmul_rows(
    x: Float[Array, "B I"], weight: Matrix, rows: range, others: Int[Array, "B N"]
) -> Float[Array, "B O"]:
    """`matmul` for the outputs in `rows` and in `others`. The rest are finite, and mean nothing."""
    is_by_row = not isinstance(weight, Quantized) or weight.block[0] == 1
    if isinstance(weight, Adapted) or not is_by_row or not is_whole(weight):
        return matmul(x, weight)
    outputs = weight.shape[0]
    batch = jnp.arange(len(x))
    if current_backend().platform == "cpu":  # which would copy a slice, but reads a stack in place
        size = row_block(outputs)
        stack = jax.tree.map(lambda leaf: leaf.reshape(-1, size, leaf.shape[-1]), weight)
        blocks = jnp.arange(rows.start // size, rows.stop // size)
        tiles = matmul(jnp.broadcast_to(x, (len(blocks), *x.shape)), stack, blocks)
        for_rows = tiles.swapaxes(0, 1).reshape(len(x), -1)
    else:
        for_rows = matmul(x, weight[rows.start : rows.stop])
    all_pairs = matmul(x, weight[others.reshape(-1)]).reshape(len(x), *others.shape)
    for_others = all_pairs[batch, batch]  # each row keeps the products with its ids alone
    result = jnp.zeros((len(x), outputs)).at[batch[:, None], others].set(for_others)
    return result.at[:, rows.start : rows.stop].set(for_rows)


def cache_matmul(
    rows: Float[Array, "B KV R X"],
    cache: Float[Array, "B KV S D"],
    filled: Int[Array, " B"] | None,
    *,
    mixes: bool = False,
) -> Float[Array, "B KV R Y"]:
    """The product whose matrix is a cache: `rows @ cache.T` or, if it `mixes`, `rows @ cache`.

    Entries past `filled` may be skipped, so the caller masks their scores and gives them no share.
    """
    if filled is not None and cpu.suits_cache(rows, cache):
        return _cache_by_kernel[mixes](rows, cache, filled)
    return _cache_by_xla(rows, cache, filled, mixes)


def look_up(table: Matrix, ids: Int[Array, "*rows"]) -> Float[Array, "*rows I"]:
    """The rows of an embedding table at `ids`, in float32."""
    if isinstance(table, Adapted):
        return look_up(table.base, ids) + matmul(table.up[ids], table.down.T)
    if isinstance(table, Quantized):
        return as_floats(table.rows(ids.reshape(-1))).reshape(*ids.shape, -1)
    return rows_in_float32(table, ids)


@jax.jit  # so that layers of one shape are traced once
def _by_xla(rows: Rows, weight: Stored, expert_ids: ExpertIds) -> Float[Array, "*tiles R O"]:
    """`matmul` by plain XLA operations."""
    if expert_ids is None:
        return _contract(rows, weight)
    if is_on_host(weight):
        return _by_offloaded_experts(rows, weight, expert_ids)

    def gather_and_contract(rows: Rows, weight: Stored) -> Array:
        return _contract(rows, weight[expert_ids])

    if rows.shape[1] == 1 and current_backend().platform == "gpu":  # the gather fuses
        return jax.checkpoint(gather_and_contract)(rows, weight)
    tiles_at_once = max(MAX_GATHERED_WEIGHTS // (weight.shape[-2] * weight.shape[-1]), 1)
    if len(rows) <= tiles_at_once:
        return gather_and_contract(rows, weight)

    @jax.checkpoint  # or a gradient would keep every tile's copy
    def run_tile(tile: tuple[Rows, Int[Array, ""]]) -> Array:
        tile_rows, expert_id = tile
        return _contract(tile_rows, weight[expert_id])

    return jax.lax.map(run_tile, (rows, expert_ids), batch_size=tiles_at_once)


def _by_offloaded_experts(
    rows: Rows, stack: Stored, expert_ids: Int[Array, " tiles"]
) -> Float[Array, "tiles R O"]:
    """Multiply by a stack in the host's memory. Only the chosen matrices cross to the device."""

    def run_tile(tile: tuple[Rows, Int[Array, ""]]) -> Array:
        tile_rows, expert_id = tile
        # XLA can move a slice, but no gather.
        take_slice = partial(jax.lax.dynamic_index_in_dim, index=expert_id, keepdims=False)
        matrix = jax.tree.map(take_slice, stack)
        return _contract(tile_rows, jax.device_put(matrix, jax.memory.Space.Device))

    return jax.lax.map(run_tile, (rows, expert_ids))


def _contract(rows: Rows, weight: Stored) -> Float[Array, "*tiles R O"]:
    """The einsum of `matmul`, in the form that each platform runs without copying the weight."""
    matrix = weight.expanded() if isinstance(weight, Quantized) else weight
    rows = rows.astype(matrix.dtype)
    is_few = isinstance(weight, Quantized) and rows.shape[-2] <= MAX_VECTOR_ROWS
    if is_few and current_backend().platform == "gpu":
        # XLA expands codes on the fly in a reduction, but makes a copy for the tensor cores.
        left, right = rows[..., None, :, :], matrix[..., None, :]
        return (left.astype(jnp.float32) * right.astype(jnp.float32)).sum(-1).swapaxes(-1, -2)
    contract = partial(
        jnp.einsum, ROWS_BY_MATRIX, precision=precision(), preferred_element_type=jnp.float32
    )
    if matrix.dtype == jnp.float32:
        return contract(rows, matrix)

    def with_row_doubled(rows: Rows, matrix: Array) -> Array:
        # For a single row XLA's CPU backend first copies the whole weight to float32.
        return contract(jnp.concatenate([rows, rows], axis=-2), matrix)[..., :1, :]

    def product(rows: Rows, matrix: Array) -> Array:
        if rows.shape[-2] > 1:
            return contract(rows, matrix)
        return jax.lax.platform_dependent(rows, matrix, cpu=with_row_doubled, default=contract)

    return with_bfloat16_derivatives(product)(rows, matrix)


def _cache_by_xla(
    rows: Float[Array, "B KV R X"], cache: Float[Array, "B KV S D"], _: Any, mixes: bool
) -> Float[Array, "B KV R Y"]:
    """`cache_matmul` by plain XLA operations, which read the whole cache."""
    spec = "bkrs,bksd->bkrd" if mixes else "bkrd,bksd->bkrs"
    contract = partial(jnp.einsum, spec, precision=EXACT, preferred_element_type=jnp.float32)
    rows = rows.astype(cache.dtype)
    if not 1 < rows.shape[2] <= MAX_VECTOR_ROWS:
        return contract(rows, cache)

    def row_by_row(rows: Array, cache: Array) -> Array:
        single_rows = jnp.split(rows, rows.shape[2], axis=2)
        return jnp.concatenate([contract(row, cache) for row in single_rows], axis=2)

    return jax.lax.platform_dependent(rows, cache, cpu=row_by_row, default=contract)


def _on_cpu(kernel: Callable[..., Array], plain: Callable[..., Array]) -> Callable[..., Array]:
    """A function that runs `kernel` on a CPU and `plain` elsewhere, with `plain`'s derivatives."""
    return with_derivatives(partial(jax.lax.platform_dependent, cpu=kernel, default=plain), plain)


_by_kernel = _on_cpu(cpu.matmul, _by_xla)
_cache_by_kernel = {
    mixes: _on_cpu(partial(cpu.cache_matmul, mixes=mixes), partial(_cache_by_xla, mixes=mixes))
    for mixes in (False, True)
}
