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

WARPS = 4
LANES = 32
THREADS = WARPS * LANES


@cache
def layout_of(rows: int, columns: int, vector: int = 1) -> Layout:
    """The layout of a matrix, with lanes along a row and warps across rows.

    Threads that are left over hold copies. A thread holds up to `vector` neighbours, and the caller
    keeps their addresses aligned.
    """
    vector = math.gcd(vector, columns, rows * columns // math.gcd(rows * columns, THREADS))
    column_lanes = math.gcd(columns // vector, LANES)
    row_lanes = math.gcd(rows, LANES // column_lanes)
    row_warps = math.gcd(rows // row_lanes, WARPS)
    column_warps = math.gcd(columns // vector // column_lanes, WARPS // row_warps)
    warp_tile = (row_lanes, column_lanes * vector)
    block_tile = (row_warps * warp_tile[0], column_warps * warp_tile[1])
    tiling = plgpu.Tiling((block_tile, warp_tile, (vector,)))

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
    """The layout of a vector that is spread over the whole block."""
    return layout_of(1, size).reduce(0)


def warp_layout(size: int) -> Layout:
    """The layout of a vector that each warp holds whole, so that reducing it needs no barrier."""
    return layout_of(WARPS, size).reduce(0)


def load(ref: Ref, layout: Layout = None) -> Array:
    """Read a vector or a matrix into registers, by default in the layout for its shape."""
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
    """Read one column of a matrix as a vector.

    Mosaic loads no vector with a stride, so this loads a matrix that is one column wide.
    """
    mosaic_layout = layout.to_mgpu()
    tiling = plgpu.Tiling(tuple((*tile, 1) for tile in mosaic_layout.tiling.tiles))

    def matrix_dims(dims: tuple[Any, ...]) -> tuple[Any, ...]:
        # Each tile has gained an axis, and dimensions are counted from the end.
        return tuple(2 * dim if isinstance(dim, int) else dim for dim in dims)

    warps, lanes = matrix_dims(mosaic_layout.warp_dims), matrix_dims(mosaic_layout.lane_dims)
    matrix = load(ref.at[:, pl.ds(column, 1)], _layout(tiling, warps, lanes))
    return jax.lax.reduce_sum(matrix.astype(dtype), (1,))


def each_row(values: Shaped[Array, " R"], columns: int, layout: Layout) -> Shaped[Array, "R C"]:
    """Broadcast a value for each row across `columns`."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (len(values), columns), (0,)), layout)


def each_column(values: Shaped[Array, " C"], rows: int, layout: Layout) -> Shaped[Array, "R C"]:
    """Broadcast a value for each column down `rows`."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (rows, len(values)), (1,)), layout)


def indices(shape: tuple[int, ...], axis: int, layout: Layout) -> Int[Array, "*shape"]:
    """Each element's index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def filled(shape: tuple[int, ...], value: float, layout: Layout) -> Shaped[Array, "*shape"]:
    """An array of one value, whose Python type gives the dtype."""
    return plgpu.layout_cast(jnp.full(shape, value, type(value)), layout)
