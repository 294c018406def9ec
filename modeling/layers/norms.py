"""Normalisation layers."""

import flax.linen as nn
from jaxtyping import Array, Float

from modeling.ops.linear import Norm, normed, unit_rms
from modeling.weights import parameter


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def weights(self, width: int) -> Norm:
        """For an operation that fuses this norm with what follows it."""
        return Norm(parameter(self, "gain", (width,), (None,), nn.initializers.ones), self.eps)

    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        return normed(x, self.weights(x.shape[-1]))


class LayerNorm(nn.Module):
    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        gain = parameter(self, "gain", x.shape[-1:], (None,), nn.initializers.ones)
        bias = parameter(self, "bias", x.shape[-1:], (None,), nn.initializers.zeros)
        return unit_rms(x - x.mean(axis=-1, keepdims=True), self.eps) * gain + bias
