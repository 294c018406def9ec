"""One-dimensional convolutions on `[batch, time, channels]`, with kernels in torch's layout."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from modeling.ops.matmul import precision
from modeling.weights import parameter

_UNSHARDED = (None, None, None)
_kernel_init = nn.initializers.normal(0.02)


class Conv(nn.Module):
    features: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int | None = None  # zeros at each end; by default what keeps the length at stride 1
    groups: int = 1
    bias: bool = True
    causal: bool = False  # all the padding goes before the start

    @nn.compact
    def __call__(self, x: Float[Array, "B T I"]) -> Float[Array, "B S O"]:
        shape = (self.features, x.shape[-1] // self.groups, self.taps)
        padding = self.dilation * (self.taps // 2) if self.padding is None else self.padding
        reach = self.dilation * (self.taps - 1) + 1
        y = jax.lax.conv_general_dilated(
            x,
            parameter(self, "kernel", shape, _UNSHARDED, _kernel_init),
            window_strides=(self.stride,),
            padding=[(reach - self.stride, 0) if self.causal else (padding, padding)],
            rhs_dilation=(self.dilation,),
            dimension_numbers=("NWC", "OIW", "NWC"),
            feature_group_count=self.groups,
            precision=precision(),
        )
        if self.bias:
            y += parameter(self, "bias", (self.features,), (None,), nn.initializers.zeros)
        return y


class Upsample(nn.Module):
    """A transposed convolution with a kernel of one or two strides, less `skip` leading steps."""

    features: int
    stride: int
    taps: int
    skip: int = 0

    @nn.compact
    def __call__(self, x: Float[Array, "B T I"]) -> Float[Array, "B T*stride O"]:
        batch, length, channels = x.shape
        shape = (channels, self.features, self.taps)
        kernel = parameter(self, "kernel", shape, _UNSHARDED, _kernel_init)
        bias = parameter(self, "bias", (self.features,), (None,), nn.initializers.zeros)
        y = jnp.einsum("bti,iok->btko", x, kernel, precision=precision())
        if self.taps > self.stride:
            early, late = jnp.split(y, 2, axis=2)
            blank = jnp.zeros_like(early[:, :1])
            y = jnp.concatenate([early, blank], axis=1) + jnp.concatenate([blank, late], axis=1)
        return y.reshape(batch, -1, self.features)[:, self.skip :][:, : length * self.stride] + bias
