"""A frozen matrix with a low-rank change that can be trained (LoRA)."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from modeling.quantized import Quantized, as_floats


class Adapted(struct.PyTreeNode):
    """`base + up @ down`, or a stack of such matrices."""

    base: Float[Array, "*stack O I"] | Quantized
    down: Float[Array, "*stack rank I"]
    up: Float[Array, "*stack O rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def __getitem__(self, index: Int[Array, ""]) -> Self:
        """One matrix of a stack."""
        return jax.tree.map(lambda leaf: leaf[index], self)

    def merged(self) -> Float[Array, "*stack O I"]:
        return as_floats(self.base) + jnp.matmul(self.up, self.down, precision="highest")
