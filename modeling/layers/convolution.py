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
    """A convolution over time, with a kernel of `taps` steps."""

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
        y = jax.lax.conv_general_dilated(
            x,
            parameter(self, "kernel", shape, _UNSHARDED, _kernel_init),
            window_strides=(self.stride,),
            padding=[self._padding_widths()],
            rhs_dilation=(self.dilation,),
            dimension_numbers=("NWC", "OIW", "NWC"),
            feature_group_count=self.groups,
            precision=precision(),
        )
        if self.bias:
            y += parameter(self, "bias", (self.features,), (None,), nn.initializers.zeros)
        return y

    @nn.nowrap
    def _padding_widths(self) -> tuple[int, int]:
        """How many zeros go before the input, and how many after it."""
        if self.causal:
            receptive_field = self.dilation * (self.taps - 1) + 1
            return receptive_field - self.stride, 0
        width = self.dilation * (self.taps // 2) if self.padding is None else self.padding
        return width, width


class Upsample(nn.Module):
    """A transposed convolution whose kernel spans one or two strides."""

    features: int
    stride: int
    taps: int
    skip: int = 0  # how many steps are dropped from the start of the output

    @nn.compact
    def __call__(self, x: Float[Array, "B T I"]) -> Float[Array, "B T*stride O"]:
        batch, length, channels = x.shape
        shape = (channels, self.features, self.taps)
        kernel = parameter(self, "kernel", shape, _UNSHARDED, _kernel_init)
        bias = parameter(self, "bias", (self.features,), (None,), nn.initializers.zeros)
        y = jnp.einsum("bti,iok->btko", x, kernel, precision=precision())
        if self.taps > self.stride:  # each step's second half overlaps the next step's first
            early, late = jnp.split(y, 2, axis=2)
            blank = jnp.zeros_like(early[:, :1])
            y = jnp.concatenate([early, blank], axis=1) + jnp.concatenate([blank, late], axis=1)
        y = y.reshape(batch, -1, self.features)[:, self.skip :]
        return y[:, : length * self.stride] + bias
