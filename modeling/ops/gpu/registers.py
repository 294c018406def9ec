"""Spreading small arrays of any size over the 128 threads of a block."""

import math
from functools import cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int, Shaped

from modeling.ops.gpu.launching import Index, Ref

Layout: TypeAlias = Any

WARPS, LANES = 4, 32
THREADS = WARPS * LANES


@cache
def layout_of(rows: int, columns: int, vector: int = 1) -> Layout:
    """Lanes go along a row and warps across rows. Threads that are left over hold copies.

    A thread holds up to `vector` neighbours, and the caller keeps their addresses aligned.
    """
    vector = math.gcd(vector, columns, rows * columns // math.gcd(rows * columns, THREADS))
    column_lanes = math.gcd(columns // vector, LANES)
    row_lanes = math.gcd(rows, LANES // column_lanes)
    row_warps = math.gcd(rows // row_lanes, WARPS)
    column_warps = math.gcd(columns // vector // column_lanes, WARPS // row_warps)
    of_warp = (row_lanes, column_lanes * vector)
    tiling = plgpu.Tiling(((row_warps * of_warp[0], column_warps * of_warp[1]), of_warp, (vector,)))

    def copies(count: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(count),) if count > 1 else ()

    warps = (*copies(WARPS // (row_warps * column_warps)), -5, -4)
    lanes = (*copies(LANES // (row_lanes * column_lanes)), -3, -2)
    return _layout(tiling, warps, lanes)


def _layout(tiling: Any, warps: tuple[Any, ...], lanes: tuple[Any, ...]) -> Layout:
    layout = mosaic.TiledLayout(tiling, warps, lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def held_values(rows: int, columns: int, vector: int = 1) -> int:
    """How many values of such a matrix each thread holds, copies included."""
    layout = layout_of(rows, columns, vector).to_mgpu()
    return math.prod(layout.registers_shape((rows, columns))) * layout.vector_length


def vector_layout(size: int) -> Layout:
    return layout_of(1, size).reduce(0)


def warp_layout(size: int) -> Layout:
    """Each warp holds the whole vector, so reducing it needs no barrier."""
    return layout_of(WARPS, size).reduce(0)


def load(ref: Ref, layout: Layout = None) -> Array:
    if layout is None:
        layout = vector_layout(*ref.shape) if len(ref.shape) == 1 else layout_of(*ref.shape)
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, values: Shaped[Array, "*shape"]) -> None:
    """Write to memory that is not swizzled, in whatever layout `values` has."""
    if values.shape == (1,):  # Mosaic stores no vector of one
        ref[0] = values.sum()
    elif hasattr(plgpu, "store"):  # from JAX 0.12 on, assigning refuses any risk of bank conflicts
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def load_column(ref: Ref, column: Index, layout: Layout, dtype: Any = jnp.float32) -> Array:
    """Mosaic loads no vector with a stride, so this loads a matrix that is one column wide."""
    wanted = layout.to_mgpu()
    tiling = plgpu.Tiling(tuple((*tile, 1) for tile in wanted.tiling.tiles))
    warps, lanes = (
        tuple(2 * dim if isinstance(dim, int) else dim for dim in dims)
        for dims in (wanted.warp_dims, wanted.lane_dims)
    )
    matrix = load(ref.at[:, pl.ds(column, 1)], _layout(tiling, warps, lanes))
    return jax.lax.reduce_sum(matrix.astype(dtype), (1,))


def each_row(values: Shaped[Array, " R"], columns: int, layout: Layout) -> Shaped[Array, "R C"]:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (len(values), columns), (0,)), layout)


def each_column(values: Shaped[Array, " C"], rows: int, layout: Layout) -> Shaped[Array, "R C"]:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (rows, len(values)), (1,)), layout)


def indices(shape: tuple[int, ...], axis: int, layout: Layout) -> Int[Array, "*shape"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def filled(shape: tuple[int, ...], value: float, layout: Layout) -> Shaped[Array, "*shape"]:
    return plgpu.layout_cast(jnp.full(shape, value, type(value)), layout)
