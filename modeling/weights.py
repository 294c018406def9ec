"""How parameters are declared, and the two modules that hold a plain matrix.

A leaf named `weight` is a matrix, stored `[out, in]` in the model's dtype, `Quantized` or
`Adapted`. Every other leaf (gains, biases, routers, convolutions, recurrent parameters) stays
float32, and so do all activations.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from modeling.axes import Axes
from modeling.ops.linear import Linear, linear
from modeling.ops.matmul import look_up
from modeling.parallel import column_parallel
from modeling.quantized import Quantized

Params: TypeAlias = PyTree[Array]
Initializer = Callable[..., Array]

MATRIX = "weight"
ROUTED_EXPERTS = re.compile(r"backbone/layer_(\d+)/moe/(?:gate|up|down)/weight")

fan_in_normal = nn.initializers.variance_scaling(0.5, "fan_in", "normal", in_axis=-1, out_axis=-2)


def parameter(
    module: nn.Module, name: str, shape: tuple[int, ...], axes: Axes, init: Initializer
) -> Any:
    """Declare a parameter with its logical axes, or fetch it."""
    if module.is_initializing():
        return module.param(name, nn.with_logical_partitioning(init, axes), shape)
    if module.is_mutable_collection("params"):  # a loader wants its shape, and no random numbers
        blank = nn.with_logical_partitioning(jnp.zeros, axes)
        return module.variable("params", name, blank, shape).value
    # `param` would trace the initialiser again to check a shape that the loader has checked.
    return nn.unbox(module.get_variable("params", name))


def dtype_of(params: Params) -> str:
    """The type in which the matrices are multiplied."""
    matrices = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Quantized))
    dtypes = {matrix.dtype for matrix in matrices}  # comparing each with a name is slow
    return "bfloat16" if any(dtype == "bfloat16" for dtype in dtypes) else "float32"


def call(module: Any, params: Params, *inputs: Any, method: str | None = None) -> Any:
    """Apply `module`, or one of its methods, with these parameters."""
    return module.apply({"params": params}, *inputs, method=method)


class Dense(nn.Module):
    """A linear layer. `axes` are the logical axes of its `[out, in]` matrix."""

    features: int
    axes: Axes
    bias: bool = False

    @nn.compact
    def weights(self, width: int) -> Linear:
        """The layer's parameters, for an operation that fuses it with others."""
        shape = (self.features, width)
        weight = parameter(self, MATRIX, shape, self.axes, fan_in_normal)
        if not self.bias:
            return Linear(weight)
        bias = parameter(self, "bias", shape[:1], self.axes[:1], nn.initializers.zeros)
        return Linear(weight, bias)

    def __call__(
        self, x: Float[Array, "*rows I"], residual: Float[Array, "*rows O"] | None = None
    ) -> Float[Array, "*rows O"]:
        layer = self.weights(x.shape[-1])
        if residual is None:
            return column_parallel(x, layer, self.axes)
        return linear(x, layer, residual)


class Embedding(nn.Module):
    """A table of vectors, which can also serve as a head."""

    entries: int
    width: int

    def setup(self) -> None:
        shape = (self.entries, self.width)
        self.table = parameter(self, MATRIX, shape, ("vocab", "embed"), fan_in_normal)

    def __call__(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows D"]:
        return look_up(self.table, ids)

    def logits(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        return column_parallel(hidden, Linear(self.table), ("vocab", "embed"))
