"""A matrix, or a stack of them, that stays quantized until a product needs it."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Shaped


class Quantized(struct.PyTreeNode):
    """`codes * scale + minimum`, with a scale for each block. Blocks at the edge may be partial."""

    # Unsigned bytes hold two codes each, the even column's in the low half.
    codes: Shaped[Array, "*stack O packed"]
    scales: Float[Array, "*stack row_blocks column_blocks"]
    minimums: Float[Array, "*stack row_blocks column_blocks"] | None
    block: tuple[int, int] = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)  # of the expanded matrix

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, packed = self.codes.shape
        return (*rows, packed * (2 if self.codes.dtype == jnp.uint8 else 1))

    def __getitem__(self, index: Int[Array, ""]) -> Self:
        """One matrix of a stack."""
        return jax.tree.map(lambda leaf: leaf[index], self)

    def expanded(self) -> Float[Array, "*stack O I"]:
        rows, columns = self.shape[-2:]

        def spread(per_block: Array) -> Array:
            tall = jnp.repeat(per_block.astype(jnp.float32), self.block[0], axis=-2)[..., :rows, :]
            return jnp.repeat(tall, self.block[1], axis=-1)[..., :columns]

        codes = self.codes
        if codes.dtype == jnp.uint8:
            codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(self.shape)
        values = codes.astype(jnp.float32) * spread(self.scales)
        if self.minimums is not None:
            values += spread(self.minimums)
        return values.astype(self.dtype)
