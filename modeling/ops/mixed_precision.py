"""The derivatives of a bfloat16 model: products of bfloat16 operands, and sums in float32.

Each rule is written for forward mode, and JAX transposes it for a gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

ROWS_BY_MATRIX = "...ri,...oi->...ro"


def with_bfloat16_derivatives(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """`product`, which is `rows @ matrix.T` in float32, with derivatives that multiply in bfloat16.

    Left to JAX, the cotangent would be float32 like the result. A gradient would then widen the
    other operand to match, and multiply them off the tensor cores.
    """
    differentiable = jax.custom_jvp(product)

    @partial(differentiable.defjvp, symbolic_zeros=True)
    def differentiate(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
        rows, matrix = primals
        rows_tangent, matrix_tangent = tangents
        result = differentiable(rows, matrix)
        # Each term is bfloat16 until it is widened, and the transpose of widening is rounding.
        tangent = jnp.zeros_like(result)
        if not isinstance(rows_tangent, SymbolicZero):
            tangent += jnp.einsum(ROWS_BY_MATRIX, rows_tangent, matrix).astype(jnp.float32)
        if not isinstance(matrix_tangent, SymbolicZero):
            tangent += jnp.einsum(ROWS_BY_MATRIX, rows, matrix_tangent).astype(jnp.float32)
        return result, tangent

    return differentiable


def summed_in_float32(weight: Float[Array, "*shape"]) -> Callable[[], Float[Array, "*shape"]]:
    """A function that returns `weight`, for a loop to call in each of its turns.

    A loop sums a gradient in its operand's dtype, and in bfloat16 a large sum loses its small
    terms. This sums them in float32. The copy only carries the gradient, so `jit` never makes it.
    """
    if weight.dtype != jnp.bfloat16:
        return lambda: weight
    return partial(_with_tangent_of, jax.lax.stop_gradient(weight), weight.astype(jnp.float32))


@jax.custom_jvp
def _with_tangent_of(value: Array, carrier: Array) -> Array:
    return value


@partial(_with_tangent_of.defjvp, symbolic_zeros=True)
def _take_tangent(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    value, _ = primals
    _, carrier_tangent = tangents
    return value, carrier_tangent.astype(value.dtype)


@jax.custom_jvp
def rows_in_float32(table: Float[Array, "V D"], ids: Array) -> Float[Array, "*rows D"]:
    """The rows of `table` at `ids`, in float32. A row's gradient is summed over its uses so too."""
    return table[ids].astype(jnp.float32)


@rows_in_float32.defjvp
def _differentiate_rows(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    table, ids = primals
    table_tangent, _ = tangents
    return rows_in_float32(table, ids), table_tangent.astype(jnp.float32)[ids]
