"""Normalisation layers."""

import flax.linen as nn
from jaxtyping import Array, Float

from modeling.ops.linear import Norm, normed, unit_rms
from modeling.weights import parameter


class RMSNorm(nn.Module):
    """Scales the last axis to a root mean square of 1, and then by a learnt gain."""

    eps: float

    @nn.compact
    def weights(self, width: int) -> Norm:
        """The norm's parameters, for an operation that fuses it with what follows."""
        return Norm(parameter(self, "gain", (width,), (None,), nn.initializers.ones), self.eps)

    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        return normed(x, self.weights(x.shape[-1]))


class LayerNorm(nn.Module):
    """Standardises the last axis, and then applies a learnt gain and bias."""

    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        gain = parameter(self, "gain", x.shape[-1:], (None,), nn.initializers.ones)
        bias = parameter(self, "bias", x.shape[-1:], (None,), nn.initializers.zeros)
        return unit_rms(x - x.mean(axis=-1, keepdims=True), self.eps) * gain + bias
