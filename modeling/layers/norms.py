"""Normalisation layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from modeling.weights import parameter


def unit_rms(x: Float[Array, "*rows D"], eps: float) -> Float[Array, "*rows D"]:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        gain = parameter(self, "gain", x.shape[-1:], (None,), nn.initializers.ones)
        return unit_rms(x, self.eps) * gain


class LayerNorm(nn.Module):
    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        gain = parameter(self, "gain", x.shape[-1:], (None,), nn.initializers.ones)
        bias = parameter(self, "bias", x.shape[-1:], (None,), nn.initializers.zeros)
        return unit_rms(x - x.mean(axis=-1, keepdims=True), self.eps) * gain + bias
