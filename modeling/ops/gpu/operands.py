"""Bringing tiles of activations and weights into shared memory, as the tensor cores read them.

Tensor cores multiply bfloat16. A float32 value is the sum of three bfloat16 terms, so it stays
exact. A tile that is stored otherwise is staged: it lands as it is, and threads rewrite it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from modeling.ops.gpu.launching import Index, Ref, padded
from modeling.ops.gpu.registers import each_row, layout_of, load, load_column
from modeling.ops.matmul import Stored
from modeling.quantized import Quantized

MMA_ROWS = 64  # the least that `wgmma` takes on its left
ROW_STEP, COLUMN_STEP = 8, 64  # a swizzled tile
MAX_PADDED_VALUES = 2**20  # padding copies an array, so only small ones get it
FORMATS = {"int8": "int8", "uint8": "int4", "float8_e4m3fn": "fp8"}


def swizzled(*shape: int) -> Any:
    transforms = (plgpu.TilingTransform((ROW_STEP, COLUMN_STEP)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def term_count(dtype: Any) -> int:
    return 1 if dtype == jnp.bfloat16 or dtype == "bfloat16" else 3


def store_terms(refs: Sequence[Ref], values: Float[Array, "R C"]) -> None:
    for ref in refs:
        ref[...] = term = values.astype(jnp.bfloat16)
        values -= term.astype(values.dtype)


def multiply_add(total: Ref, left: Sequence[Ref], right: Sequence[Ref]) -> int:
    """Start `total += left @ right`, less the terms below float32's last bit. Counts the calls."""
    pairs = [(a, b) for rank, a in enumerate(left) for b in right[: len(right) - rank]]
    for a, b in reversed(pairs):
        plgpu.wgmma(total, a, b)
    return len(pairs)


def transposed(refs: Sequence[Ref]) -> list[Ref]:
    return [ref.transpose((1, 0)) for ref in refs]


@dataclass(frozen=True)
class TileStream:
    """The slots through which tiles of `rows` by `columns` pass."""

    rows: int
    columns: int
    terms: int
    staged_from: tuple[int, Any] | None  # how many columns land, and of which type
    window: int = 0  # how many rows a product reads, if that is more than a tile has
    staged_slots: int = 2  # one is enough if a step waits for its products

    @property
    def loaded_bytes(self) -> int:
        """Of one tile, as it comes from global memory."""
        columns, dtype = self.staged_from or (self.columns, jnp.bfloat16)
        return self.rows * columns * jnp.dtype(dtype).itemsize

    @property
    def staged_values(self) -> int:
        """How many the threads write for one tile."""
        return self.rows * self.columns * self.terms if self.staged_from else 0

    def bytes(self, stages: int) -> int:
        landing = stages * self.loaded_bytes if self.staged_from else 0
        return landing + 2 * self.terms * self._tile_rows(stages) * self.columns

    def scratch(self, stages: int) -> tuple[Any, list[Any]]:
        tiles = [swizzled(self._tile_rows(stages), self.columns) for _ in range(self.terms)]
        if not self.staged_from:
            return None, tiles
        return plgpu.SMEM((stages, self.rows, self.staged_from[0]), self.staged_from[1]), tiles

    def landed(self, scratch: Any, slot: Index, first: Index, count: int) -> Ref:
        """Rows of a slot's tile, as they come from global memory."""
        if self.staged_from:
            return scratch[0].at[slot, pl.ds(first, count)]
        return scratch[1][0].at[pl.ds(pl.multiple_of(slot * self.rows + first, ROW_STEP), count)]

    def fetch(self, source: Ref, scratch: Any, slot: Index, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, self.landed(scratch, slot, 0, source.shape[0]), barrier)

    def stage(self, scratch: Any, step: Index, values: Float[Array, "rows columns"]) -> None:
        slot = jax.lax.rem(step, self.staged_slots)
        store_terms(self._rows_at(scratch[1], slot, self.rows), values)

    def operand(self, scratch: Any, step: Index, slot: Index) -> list[Ref]:
        slot = jax.lax.rem(step, self.staged_slots) if self.staged_from else slot
        return self._rows_at(scratch[1], slot, max(self.rows, self.window))

    def _tile_rows(self, stages: int) -> int:
        # Tiles lie end to end, and a window runs on into the next ones. Those rows of the
        # product are never read, and a lone row costs 8 rows of memory rather than 64.
        slots = min(stages, self.staged_slots) if self.staged_from else stages
        return (slots - 1) * self.rows + max(self.rows, self.window)

    def _rows_at(self, tiles: list[Ref], slot: Index, count: int) -> list[Ref]:
        start = pl.multiple_of(slot * self.rows, ROW_STEP)
        return [tile.at[pl.ds(start, count)] for tile in tiles]


def format_of(weight: Any) -> str | None:
    """The name of a weight's storage, if the kernels read it."""
    if not isinstance(weight, Quantized):
        name = getattr(getattr(weight, "dtype", None), "name", None)  # an adapted one has none
        return name if name in ("bfloat16", "float32") else None
    rows, columns = weight.block
    is_tiled = (rows == 1 or rows % 128 == 0) and columns in (32, 64, 128)[: 3 - weight.is_packed]
    return FORMATS[weight.codes.dtype.name] if is_tiled and weight.dtype == "bfloat16" else None


def common_format(weights: Sequence[Any], row_step: int) -> str | None:
    """The format of them all, if one kernel can read them in tiles of `row_step` rows."""
    forms = {(format_of(weight), getattr(weight, "block", None)) for weight in weights}
    shapes = [weight.shape for weight in weights]
    ragged = [shape for shape in shapes if shape[-2] % row_step or shape[-1] % COLUMN_STEP]
    is_small = all(math.prod(shape) <= MAX_PADDED_VALUES for shape in ragged)
    return forms.pop()[0] if len(forms) == 1 and is_small else None


def tiled(weight: Any, outputs: int, width: int) -> Stored:
    """Padded to `outputs` by `width`."""
    if not isinstance(weight, Quantized):
        return padded(weight, outputs, width)
    grid = pl.cdiv(outputs, weight.block[0]), pl.cdiv(width, weight.block[1])
    scales, minimums = jax.tree.map(lambda a: padded(a, *grid), (weight.scales, weight.minimums))
    codes = padded(weight.codes, outputs, width // (1 + weight.is_packed))
    return weight.replace(codes=codes, scales=scales, minimums=minimums)


def codes_of(weight: Any) -> Ref:
    return weight.codes if isinstance(weight, Quantized) else weight


def dequantized(
    codes: Ref, weight: Quantized, first_row: Index, first_column: Index
) -> Float[Array, "rows columns"]:
    """A tile of `codes`, as `Quantized.expanded` gives it, but in `unpacking_order`."""
    (rows, size), (block_rows, block_columns) = codes.shape, weight.block
    columns = size * (1 + weight.is_packed)
    span = min(block_columns, columns) // (1 + weight.is_packed)
    layout, parts = layout_of(rows, span, 8), []
    # Such a code and its scale are both exact in bfloat16, so a product of pairs rounds the same.
    is_narrow = codes.dtype == jnp.int8 and weight.scales.dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if is_narrow and weight.minimums is None else jnp.float32

    def spread(grid: Ref, block: Index) -> Array:
        block = jnp.minimum(block, grid.shape[1] - 1)  # past the edge, the activations are zero
        if block_rows > 1:
            return grid[jax.lax.div(first_row, block_rows), block].astype(dtype)
        column = load_column(grid.at[pl.ds(first_row, rows)], block, layout.reduce(1), dtype)
        return each_row(column, span, layout)

    for index in range(size // span):
        part = load(codes.at[:, pl.ds(index * span, span)], layout)
        block = jax.lax.div(first_column, block_columns) + index
        scale = spread(weight.scales, block)
        minimum = None if weight.minimums is None else spread(weight.minimums, block)
        for values in _as_floats(part, dtype):
            values *= scale
            parts.append((values if minimum is None else values + minimum).astype(jnp.bfloat16))
    return jnp.concatenate(parts, axis=1)


def _as_floats(codes: Array, dtype: Any) -> list[Array]:
    """The instruction that converts integers is too slow to keep up with the memory."""
    if codes.dtype == jnp.uint8:
        wide, bits = codes.astype(jnp.int32), np.float32(2**23).view(np.int32)
        halves = (wide & 15 | bits, wide >> 4 | bits)
        return [jax.lax.bitcast_convert_type(half, jnp.float32) - 2**23 for half in halves]
    return [(codes.astype(jnp.bfloat16) if codes.dtype == jnp.int8 else codes).astype(dtype)]


def unpacking_order(x: Float[Array, "R I"], weight: Stored) -> Float[Array, "R I"]:
    """Four-bit codes unpack as a block's even columns and then its odd ones, so `x` follows."""
    if not (isinstance(weight, Quantized) and weight.is_packed):
        return x
    return x.reshape(len(x), -1, weight.block[1] // 2, 2).swapaxes(2, 3).reshape(x.shape)
