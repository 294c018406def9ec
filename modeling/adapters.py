"""A frozen matrix with a low-rank change that can be trained (LoRA)."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from modeling.quantized import Quantized, as_floats, quantize

MIN_SURVIVING_SHARE = 0.9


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


class Rounding(NamedTuple):
    """What rounding does to a change of some weights, as two sums of squares."""

    change: float
    error: float

    @classmethod
    def of(cls, before: Any, wanted: Any, rounded: Any) -> Self:
        """Measure it for weights that went from `before` to `wanted`, and were then `rounded`."""
        return cls(
            change=float(_squared_distance(wanted, before)),
            error=float(_squared_distance(wanted, rounded)),
        )

    @classmethod
    def total(cls, parts: Collection[Self]) -> Self:
        return cls(sum(part.change for part in parts), sum(part.error for part in parts))

    @property
    def surviving_share(self) -> float:
        """1 if nothing is rounded, and 0 if the result is no nearer than the unchanged weights."""
        if self.change == 0:
            return 1.0
        return max(1 - self.error / self.change, 0.0)

    @property
    def keeps_change(self) -> bool:
        return self.surviving_share >= MIN_SURVIVING_SHARE


@jax.jit
def _squared_distance(first: Any, second: Any) -> Float[Array, ""]:
    return jnp.sum(jnp.square(as_floats(first) - as_floats(second)))


def folded(params: PyTree) -> PyTree:
    """Merge each adapter of `params` into its matrix.

    A matrix keeps its dtype or quantization if the change survives that, and is otherwise widened
    until it does. The types depend on the values, so this cannot be traced.
    """

    def merge(leaf: Any) -> Any:
        if not isinstance(leaf, Adapted):
            return leaf
        if not jnp.any(leaf.up):  # quantizing again could move the codes
            return leaf.base
        merged = leaf.merged()
        for rounded in _narrowest_first(merged, like=leaf.base):
            if Rounding.of(leaf.base, merged, rounded).keeps_change:
                return rounded
        return merged

    return jax.tree.map(merge, params, is_leaf=lambda node: isinstance(node, Adapted))


def _narrowest_first(
    matrix: Float[Array, "*stack O I"], like: Float[Array, "*stack O I"] | Quantized
) -> Iterator[Float[Array, "*stack O I"] | Quantized]:
    """Yield `matrix` in the form of `like`, and then in each wider one up to its dtype."""
    if isinstance(like, Quantized):
        yield quantize(matrix, like.codes.dtype.name, like.block, like.dtype, like.scales.dtype)
        if like.is_packed:
            yield quantize(matrix, "int8", like.block, like.dtype, like.scales.dtype)
    yield matrix.astype(like.dtype)
