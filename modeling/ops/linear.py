"""Linear layers, with the norm before them and the activation or the residual after."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from modeling.config import Activation
from modeling.ops.dispatch import current_backend, is_whole, operation
from modeling.ops.matmul import Matrix, matmul

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class Linear(NamedTuple):
    weight: Matrix
    bias: Float[Array, " O"] | None = None


class Norm(struct.PyTreeNode):
    """RMSNorm."""

    gain: Float[Array, " D"]
    eps: float = struct.field(pytree_node=False)


def unit_rms(x: Float[Array, "*rows D"], eps: float) -> Float[Array, "*rows D"]:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def normed(x: Float[Array, "*rows D"], norm: Norm | None) -> Float[Array, "*rows D"]:
    return x if norm is None else unit_rms(x, norm.eps) * norm.gain


def activated(parts: Sequence[Float[Array, "*rows F"]], activation: Activation) -> Array:
    """Of the `up` projection, or of `gate` and `up`."""
    first = ACTIVATIONS[activation](parts[0])
    return first * parts[1] if len(parts) > 1 else first


def input_dtype(*weights: Matrix) -> str:
    """The type in which to hand activations to `weights`. A kernel reads the narrower faster."""
    is_narrow = all(getattr(weight, "dtype", None) == "bfloat16" for weight in weights)
    return "bfloat16" if is_narrow and current_backend().kernels else "float32"


@operation
def project(
    x: Float[Array, "*rows I"], layers: Sequence[Linear], norm: Norm | None = None
) -> list[Float[Array, "*rows _"]]:
    """Each layer's output for one input, such as the queries, keys and values."""
    x, weights = normed(x, norm), [layer.weight for layer in layers]
    if _joins(weights):
        ends = np.cumsum([weight.shape[0] for weight in weights])
        outputs = jnp.split(matmul(x, jnp.concatenate(weights)), ends[:-1], axis=-1)  # type: ignore[arg-type]
    else:
        outputs = [matmul(x, weight) for weight in weights]
    return [y if own.bias is None else y + own.bias for y, own in zip(outputs, layers, strict=True)]


@operation
def linear(
    x: Float[Array, "*rows I"], layer: Linear, residual: Float[Array, "*rows O"] | None = None
) -> Float[Array, "*rows O"]:
    y = matmul(x, layer.weight)
    y = y if layer.bias is None else y + layer.bias
    return y if residual is None else residual + y


@operation
def mlp(
    x: Float[Array, "*rows I"],
    inner: Sequence[Linear],
    down: Linear,
    norm: Norm | None,
    residual: Float[Array, "*rows O"] | None,
    *,
    activation: Activation,
) -> Float[Array, "*rows O"]:
    return linear(activated(project(x, inner, norm), activation), down, residual)


@operation
def linear_then_mlp(
    x: Float[Array, "*rows I"],
    layer: Linear,
    residual: Float[Array, "*rows D"],
    inner: Sequence[Linear],
    down: Linear,
    norm: Norm,
    *,
    activation: Activation,
) -> Float[Array, "*rows D"]:
    """A transformer block from its attention's output on."""
    y = linear(x, layer, residual)
    return mlp(y, inner, down, norm, y, activation=activation)


def _joins(weights: Sequence[Matrix]) -> bool:
    """On a GPU, XLA reads joined matrices where they lie. A CPU or a mesh would copy them."""
    is_alike = all(isinstance(own, jax.Array) and own.dtype == weights[0].dtype for own in weights)  # type: ignore[union-attr]
    return (
        current_backend().platform == "gpu" and len(weights) > 1 and is_alike and is_whole(weights)
    )
