"""A frozen matrix with a low-rank change that can be trained (LoRA)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from modeling.quantized import Quantized, as_floats, quantize


class Adapted(struct.PyTreeNode):
    """A matrix `base + up @ down`, or a stack of such matrices."""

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
        """The sum as one float32 matrix."""
        return as_floats(self.base) + jnp.matmul(self.up, self.down, precision="highest")


def folded(params: PyTree) -> PyTree:
    """Merge each adapter of `params` into its matrix, which keeps its dtype or quantization."""

    def merge(leaf: Any) -> Any:
        if not isinstance(leaf, Adapted):
            return leaf
        base = leaf.base
        if not isinstance(base, Quantized):
            return leaf.merged().astype(base.dtype)
        return quantize(
            leaf.merged(), base.codes.dtype.name, base.block, base.dtype, base.scales.dtype
        )

    return jax.tree.map(merge, params, is_leaf=lambda node: isinstance(node, Adapted))
