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
    """The parameters of a linear layer."""

    weight: Matrix
    bias: Float[Array, " O"] | None = None


class Norm(struct.PyTreeNode):
    """The parameters of an RMSNorm."""

    gain: Float[Array, " D"]
    eps: float = struct.field(pytree_node=False)


def unit_rms(x: Float[Array, "*rows D"], eps: float) -> Float[Array, "*rows D"]:
    """Scale the last axis to a root mean square of 1."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def normed(x: Float[Array, "*rows D"], norm: Norm | None) -> Float[Array, "*rows D"]:
    """Apply an RMSNorm, if there is one."""
    return x if norm is None else unit_rms(x, norm.eps) * norm.gain


def activate(parts: Sequence[Float[Array, "*rows F"]], activation: Activation) -> Array:
    """Apply the activation to the `up` projection, or to `gate` and then multiply by `up`."""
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
    x = normed(x, norm)
    weights = [layer.weight for layer in layers]
    if _should_concatenate(weights):
        ends = np.cumsum([weight.shape[0] for weight in weights])
        joined = jnp.concatenate(weights)  # type: ignore[arg-type]
        outputs = jnp.split(matmul(x, joined), ends[:-1], axis=-1)
    else:
        outputs = [matmul(x, weight) for weight in weights]
    return [_add_bias(y, layer) for y, layer in zip(outputs, layers, strict=True)]


@operation
def linear(
    x: Float[Array, "*rows I"], layer: Linear, residual: Float[Array, "*rows O"] | None = None
) -> Float[Array, "*rows O"]:
    """Apply a linear layer, and add the residual if there is one."""
    y = _add_bias(matmul(x, layer.weight), layer)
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
    """A feed-forward network, with an optional norm before it and residual after it."""
    hidden = activate(project(x, inner, norm), activation)
    return linear(hidden, down, residual)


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
    """The end of a transformer block: its attention's output layer, and then its MLP."""
    y = linear(x, layer, residual)
    return mlp(y, inner, down, norm, y, activation=activation)


def _add_bias(y: Float[Array, "*rows O"], layer: Linear) -> Float[Array, "*rows O"]:
    return y if layer.bias is None else y + layer.bias


def _should_concatenate(weights: Sequence[Matrix]) -> bool:
    """Whether to multiply by `weights` as one matrix.

    On a GPU, XLA reads concatenated matrices where they lie. A CPU or a mesh would copy them.
    """
    if current_backend().platform != "gpu" or len(weights) < 2:
        return False
    arrays = [weight for weight in weights if isinstance(weight, jax.Array)]
    dtypes = {array.dtype for array in arrays}
    return len(arrays) == len(weights) and len(dtypes) == 1 and is_whole(weights)
