"""How parameters are declared, and the one product that every matrix goes through.

A leaf named `weight` is a matrix, stored `[out, in]` in the model's dtype or `Quantized`.
Every other leaf (gains, biases, routers, convolutions, recurrent parameters) stays float32, and so
do all activations.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from modeling.quantized import Quantized

Params: TypeAlias = PyTree[Array]
Axes = tuple[str | None, ...]
Initializer = Callable[..., Array]

MATRIX = "weight"
# GPUs would otherwise round float32 operands to 10 bits.
EXACT = jax.lax.Precision.HIGHEST
# On a CPU, XLA gathers from a bfloat16 weight by way of float32. Left in a loop, the conversion
# fuses with the gather; moved out of it, it would copy every expert and the whole embedding.
COMPILER_OPTIONS = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}

fan_in_normal = nn.initializers.variance_scaling(0.5, "fan_in", "normal", in_axis=-1, out_axis=-2)


def parameter(
    module: nn.Module, name: str, shape: tuple[int, ...], axes: Axes, init: Initializer
) -> Any:
    """Declare a parameter with its logical axes, or fetch it."""
    if module.is_initializing():
        return module.param(name, nn.with_logical_partitioning(init, axes), shape)
    # `param` would trace the initialiser again to check a shape that the loader has checked.
    return module.get_variable("params", name)


def call(module: Any, params: Params, *inputs: Any, method: str | None = None) -> Any:
    return module.apply({"params": params}, *inputs, method=method)


def product(
    x: Float[Array, "*rows I"], weight: Float[Array, "O I"] | Quantized
) -> Float[Array, "*rows O"]:
    """`x @ weight.T`, with operands in the weight's dtype and sums in float32."""
    if isinstance(weight, Quantized):
        weight = weight.expanded()
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    count = len(rows)
    if count == 1 and weight.dtype != jnp.float32 and jax.default_backend() == "cpu":
        # For a single row XLA's CPU backend first copies the whole weight to float32.
        rows = jnp.pad(rows, ((0, 1), (0, 0)))
    out = jnp.einsum("ri,oi->ro", rows, weight, precision=EXACT, preferred_element_type=jnp.float32)
    return out[:count].reshape(*x.shape[:-1], -1)


class Dense(nn.Module):
    features: int
    axes: Axes
    bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*rows I"]) -> Float[Array, "*rows O"]:
        shape = (self.features, x.shape[-1])
        y = product(x, parameter(self, MATRIX, shape, self.axes, fan_in_normal))
        if self.bias:
            y += parameter(self, "bias", shape[:1], self.axes[:1], nn.initializers.zeros)
        return y


class Embedding(nn.Module):
    entries: int
    width: int

    def setup(self) -> None:
        shape = (self.entries, self.width)
        self.table = parameter(self, MATRIX, shape, ("vocab", "embed"), fan_in_normal)

    def __call__(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows D"]:
        return self.table[ids].astype(jnp.float32)

    def logits(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        return product(hidden, self.table)
