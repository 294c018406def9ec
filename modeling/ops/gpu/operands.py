"""Bringing tiles of activations and weights into shared memory, as the tensor cores read them.

Tensor cores multiply bfloat16. A float32 value is the sum of three bfloat16 terms, so it stays
exact. A tile that is stored otherwise is staged: it lands as it is, and threads rewrite it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from modeling.ops.gpu.launching import Index, Ref, pad_to
from modeling.ops.gpu.registers import each_row, layout_of, load, load_column
from modeling.ops.matmul import Stored
from modeling.quantized import Quantized

MMA_ROWS = 64  # the least that `wgmma` takes on its left
ROW_STEP, COLUMN_STEP = 8, 64  # a swizzled tile
MAX_PADDED_VALUES = 2**20  # padding copies an array, so only small ones get it
FORMATS = {"int8": "int8", "uint8": "int4", "float8_e4m3fn": "fp8"}


def swizzled_buffer(*shape: int) -> Any:
    """A bfloat16 buffer in shared memory, in the layout that the tensor cores read."""
    transforms = (plgpu.TilingTransform((ROW_STEP, COLUMN_STEP)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def term_count(dtype: Any) -> int:
    """How many bfloat16 terms hold a value of `dtype` exactly."""
    return 1 if dtype == jnp.bfloat16 or dtype == "bfloat16" else 3


def store_terms(refs: Sequence[Ref], values: Float[Array, "R C"]) -> None:
    """Split `values` into bfloat16 terms, largest first, and write one to each of `refs`."""
    for ref in refs:
        term = values.astype(jnp.bfloat16)
        ref[...] = term
        values -= term.astype(values.dtype)


def multiply_add(total: Ref, left: Sequence[Ref], right: Sequence[Ref]) -> int:
    """Start `total += left @ right`, and return how many `wgmma` calls that took.

    Both sides are lists of terms. Products that lie below float32's last bit are left out.
    """
    pairs = []
    for rank, left_term in enumerate(left):
        pairs += [(left_term, right_term) for right_term in right[: len(right) - rank]]
    for left_term, right_term in reversed(pairs):
        plgpu.wgmma(total, left_term, right_term)
    return len(pairs)


def transpose_terms(refs: Sequence[Ref]) -> list[Ref]:
    return [ref.transpose((1, 0)) for ref in refs]


class Landing(NamedTuple):
    """The form in which a staged tile arrives from global memory."""

    columns: int
    dtype: Any


class TileBuffers(NamedTuple):
    """The shared memory of a `TileStream`."""

    landing: Ref  # where tiles arrive if they are staged, and otherwise None
    terms: list[Ref]  # what the tensor cores read


@dataclass(frozen=True)
class TileStream:
    """The slots through which tiles of `rows` by `columns` pass."""

    rows: int
    columns: int
    terms: int
    staged_from: Landing | None  # None if the tensor cores read a tile as it lands
    window: int = 0  # how many rows a product reads, if that is more than a tile has
    staged_slots: int = 2  # one is enough if a step waits for its products

    @property
    def loaded_bytes(self) -> int:
        """The size of one tile as it comes from global memory."""
        columns, dtype = self.staged_from or Landing(self.columns, jnp.bfloat16)
        return self.rows * columns * jnp.dtype(dtype).itemsize

    @property
    def staged_values(self) -> int:
        """How many values the threads write for one tile."""
        return self.rows * self.columns * self.terms if self.staged_from else 0

    def bytes(self, stages: int) -> int:
        """The shared memory that a pipeline of `stages` needs."""
        landing = stages * self.loaded_bytes if self.staged_from else 0
        return landing + 2 * self.terms * self._tile_rows(stages) * self.columns

    def scratch(self, stages: int) -> TileBuffers:
        """The buffers to allocate for a pipeline of `stages`."""
        tiles = [swizzled_buffer(self._tile_rows(stages), self.columns) for _ in range(self.terms)]
        if not self.staged_from:
            return TileBuffers(None, tiles)
        columns, dtype = self.staged_from
        return TileBuffers(plgpu.SMEM((stages, self.rows, columns), dtype), tiles)

    def landed(self, buffers: TileBuffers, slot: Index, first: Index, count: int) -> Ref:
        """Rows of a slot's tile, as they come from global memory."""
        if self.staged_from:
            return buffers.landing.at[slot, pl.ds(first, count)]
        start = pl.multiple_of(slot * self.rows + first, ROW_STEP)
        return buffers.terms[0].at[pl.ds(start, count)]

    def fetch(self, source: Ref, buffers: TileBuffers, slot: Index, barrier: Ref) -> None:
        """Start loading `source` into a slot. `barrier` tells when it has landed."""
        plgpu.copy_gmem_to_smem(source, self.landed(buffers, slot, 0, source.shape[0]), barrier)

    def stage(
        self, buffers: TileBuffers, step: Index, values: Float[Array, "rows columns"]
    ) -> None:
        """Write a step's tile as terms, for the tensor cores."""
        slot = jax.lax.rem(step, self.staged_slots)
        store_terms(self._rows_at(buffers.terms, slot, self.rows), values)

    def operand(self, buffers: TileBuffers, step: Index, slot: Index) -> list[Ref]:
        """The terms of a step's tile, as the tensor cores read them."""
        slot = jax.lax.rem(step, self.staged_slots) if self.staged_from else slot
        return self._rows_at(buffers.terms, slot, max(self.rows, self.window))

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
        dtype = getattr(weight, "dtype", None)  # an adapted matrix has none
        name = getattr(dtype, "name", None)
        return name if name in ("bfloat16", "float32") else None
    rows, columns = weight.block
    block_widths = (32, 64) if weight.is_packed else (32, 64, 128)
    is_tiled = (rows == 1 or rows % 128 == 0) and columns in block_widths
    return FORMATS[weight.codes.dtype.name] if is_tiled and weight.dtype == "bfloat16" else None


def common_format(weights: Sequence[Any], row_step: int) -> str | None:
    """The format that `weights` share, if one kernel can read them in tiles of `row_step` rows."""
    forms = {(format_of(weight), getattr(weight, "block", None)) for weight in weights}
    shapes = [weight.shape for weight in weights]
    ragged = [shape for shape in shapes if shape[-2] % row_step or shape[-1] % COLUMN_STEP]
    is_small = all(math.prod(shape) <= MAX_PADDED_VALUES for shape in ragged)
    if len(forms) != 1 or not is_small:
        return None
    form, _ = forms.pop()
    return form


def pad_weight(weight: Any, outputs: int, width: int) -> Stored:
    """Pad a matrix or a stack, quantized or not, to `outputs` by `width`."""
    if not isinstance(weight, Quantized):
        return pad_to(weight, outputs, width)
    grid = pl.cdiv(outputs, weight.block[0]), pl.cdiv(width, weight.block[1])
    scales = pad_to(weight.scales, *grid)
    minimums = None if weight.minimums is None else pad_to(weight.minimums, *grid)
    codes = pad_to(weight.codes, outputs, width // weight.codes_per_element)
    return weight.replace(codes=codes, scales=scales, minimums=minimums)


def codes_of(weight: Any) -> Ref:
    """The array that a kernel loads: a quantized weight's codes, or the weight itself."""
    return weight.codes if isinstance(weight, Quantized) else weight


def dequantize_tile(
    codes: Ref, weight: Quantized, first_row: Index, first_column: Index
) -> Float[Array, "rows columns"]:
    """Expand a tile of `codes` as `Quantized.expanded` does, but in the order of unpacking."""
    rows, size = codes.shape
    block_rows, block_columns = weight.block
    columns = size * weight.codes_per_element
    span = min(block_columns, columns) // weight.codes_per_element
    layout = layout_of(rows, span, 8)
    # Such a code and its scale are both exact in bfloat16, so a product of pairs rounds the same.
    is_narrow = codes.dtype == jnp.int8 and weight.scales.dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if is_narrow and weight.minimums is None else jnp.float32

    def spread(grid: Ref, block: Index) -> Array:
        block = jnp.minimum(block, grid.shape[1] - 1)  # past the edge, the activations are zero
        if block_rows > 1:
            return grid[jax.lax.div(first_row, block_rows), block].astype(dtype)
        column = load_column(grid.at[pl.ds(first_row, rows)], block, layout.reduce(1), dtype)
        return each_row(column, span, layout)

    parts = []
    for index in range(size // span):
        part = load(codes.at[:, pl.ds(index * span, span)], layout)
        block = jax.lax.div(first_column, block_columns) + index
        scale = spread(weight.scales, block)
        minimum = None if weight.minimums is None else spread(weight.minimums, block)
        for values in _as_floats(part, dtype):
            values *= scale
            if minimum is not None:
                values += minimum
            parts.append(values.astype(jnp.bfloat16))
    return jnp.concatenate(parts, axis=1)


def _as_floats(codes: Array, dtype: Any) -> list[Array]:
    """Convert codes to floats. Packed ones give two arrays, of the even and the odd columns.

    The instruction that converts integers is too slow to keep up with the memory.
    """
    if codes.dtype == jnp.uint8:
        # The float 2**23 with a code in its lowest bits is 2**23 plus that code.
        offset_bits = np.float32(2**23).view(np.int32)
        wide = codes.astype(jnp.int32)
        halves = ((wide & 15) | offset_bits, (wide >> 4) | offset_bits)
        return [jax.lax.bitcast_convert_type(half, jnp.float32) - 2**23 for half in halves]
    if codes.dtype == jnp.int8:
        codes = codes.astype(jnp.bfloat16)
    return [codes.astype(dtype)]


def to_unpacking_order(x: Float[Array, "R I"], weight: Stored) -> Float[Array, "R I"]:
    """Reorder the columns of `x` to match those of the dequantized `weight`.

    Four-bit codes unpack as a block's even columns and then its odd ones.
    """
    if not (isinstance(weight, Quantized) and weight.is_packed):
        return x
    return x.reshape(len(x), -1, weight.block[1] // 2, 2).swapaxes(2, 3).reshape(x.shape)
