"""A matrix, or a stack of them, that stays quantized until a product needs it."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

Block = tuple[int, int]
# The largest code of each type. Unsigned bytes hold two codes, the even column's in the low half.
LARGEST_CODES = {"int8": 127, "uint8": 15, "float8_e4m3fn": 448}


class Quantized(struct.PyTreeNode):
    """A matrix stored as `codes * scale + minimum`, with a scale and a minimum for each block.

    Blocks at the edge may be partial.
    """

    codes: Shaped[Array, "*stack O packed"]
    scales: Float[Array, "*stack row_blocks column_blocks"]
    minimums: Float[Array, "*stack row_blocks column_blocks"] | None
    block: Block = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)  # of the expanded matrix

    @property
    def is_packed(self) -> bool:
        """Whether each byte holds two four-bit codes."""
        return self.codes.dtype == jnp.uint8

    @property
    def codes_per_element(self) -> int:
        return 2 if self.is_packed else 1

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, packed = self.codes.shape
        return (*rows, packed * self.codes_per_element)

    def __getitem__(self, index: Any) -> Self:
        """Matrices of a stack, or rows of a matrix whose blocks are one row high."""
        return jax.tree.map(lambda leaf: leaf[index], self)

    def rows(self, ids: Int[Array, " N"]) -> Self:
        """The rows at `ids`, still quantized."""
        scales, minimums = jax.tree.map(
            lambda grid: grid[ids // self.block[0]], (self.scales, self.minimums)
        )
        block = (1, self.block[1])
        return self.replace(codes=self.codes[ids], scales=scales, minimums=minimums, block=block)

    def expanded(self) -> Float[Array, "*stack O I"]:
        """The dequantized matrix. It is frozen: no gradient reaches its codes or scales."""
        codes = self.codes
        if self.is_packed:
            codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(self.shape)
        values = codes.astype(jnp.float32) * _spread(self.scales, self.block, self.shape)
        if self.minimums is not None:
            values += _spread(self.minimums, self.block, self.shape)
        return jax.lax.stop_gradient(values.astype(self.dtype))


def as_floats(matrix: Float[Array, "*stack O I"] | Quantized) -> Float[Array, "*stack O I"]:
    """The matrix in float32, dequantized if need be."""
    if isinstance(matrix, Quantized):
        return matrix.replace(dtype="float32").expanded()
    return matrix.astype(jnp.float32)


@jax.jit(static_argnums=(1, 2, 3, 4))
def quantize(
    matrix: Float[Array, "*stack O I"], kind: str, block: Block, dtype: str, grid_type: DTypeLike
) -> Quantized:
    """Round a matrix to the nearest codes of type `kind`, with scales of type `grid_type`.

    Four-bit codes span the range of a block, and the others are symmetric about zero.
    """
    values = matrix.astype(jnp.float32)
    largest = LARGEST_CODES[kind]
    *stack, rows, columns = values.shape
    padding = [(0, 0)] * len(stack) + [(0, -rows % block[0]), (0, -columns % block[1])]
    blocks = jnp.pad(values, padding, mode="edge")
    blocks = blocks.reshape(*stack, -1, block[0], blocks.shape[-1] // block[1], block[1])
    within_block = (-3, -1)
    low, high = blocks.min(within_block), blocks.max(within_block)
    if kind == "uint8":
        minimums = low.astype(grid_type)
        span = jnp.abs(high - minimums)
        smallest = 0
    else:
        minimums = None
        span = jnp.maximum(high, -low)
        smallest = -largest
    span = jnp.where(jnp.isnan(blocks).any(within_block), jnp.nan, span)  # XLA's extremes skip NaN

    # Codes are found from the scales as they are stored, so the scales' rounding costs nothing.
    scales = (span / largest).astype(grid_type)
    if minimums is not None:
        values -= _spread(minimums, block, values.shape)
    steps = values / _spread(jnp.where(scales > 0, scales, 1), block, values.shape)
    steps = jnp.clip(steps, smallest, largest)
    if jnp.issubdtype(kind, jnp.integer):
        steps = jnp.round(steps)
    codes = steps.astype(kind)
    if kind == "uint8":
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return Quantized(codes, scales, minimums, block, dtype)


def _spread(grid: Array, block: Block, shape: tuple[int, ...]) -> Float[Array, "*stack O I"]:
    """Repeat each block's value over the entries of its block."""
    tall = jnp.repeat(grid.astype(jnp.float32), block[0], axis=-2)[..., : shape[-2], :]
    return jnp.repeat(tall, block[1], axis=-1)[..., : shape[-1]]
