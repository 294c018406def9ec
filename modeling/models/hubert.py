"""HuBERT base, masked so that a padded clip gives the features of an unpadded one."""

from dataclasses import dataclass
from typing import get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.config import AttentionConfig, MLPConfig, Projection
from modeling.layers.attention import OpenAttention
from modeling.layers.convolution import Conv
from modeling.layers.mlp import MLP
from modeling.layers.norms import LayerNorm
from modeling.ops.linear import ACTIVATIONS
from modeling.sequences import length_mask, zero_padding
from modeling.weights import Dense, parameter

gelu = ACTIVATIONS["gelu"]


@dataclass(frozen=True)
class HubertConfig:
    """The sizes of HuBERT. The defaults are those of the base model."""

    hidden_size: int = 768
    num_layers: int = 12
    heads: int = 12
    mlp_width: int = 3072
    channels: int = 512
    taps: tuple[int, ...] = (10, 3, 3, 3, 3, 2, 2)
    strides: tuple[int, ...] = (5, 2, 2, 2, 2, 2, 2)
    position_taps: int = 128
    position_groups: int = 16


class ClipNorm(nn.Module):
    """Normalises each channel over the whole clip."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T C"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T C"]:
        def mean(values: Float[Array, "B T C"]) -> Float[Array, "B 1 C"]:
            return zero_padding(values, n_valid).sum(axis=1, keepdims=True) / n_valid[:, None, None]

        gain = parameter(self, "gain", x.shape[-1:], (None,), nn.initializers.ones)
        bias = parameter(self, "bias", x.shape[-1:], (None,), nn.initializers.zeros)
        x -= mean(x)
        return x * jax.lax.rsqrt(mean(x * x) + 1e-5) * gain + bias


class HubertLayer(nn.Module):
    """A transformer layer with a norm after each residual (post-norm)."""

    config: HubertConfig

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        visible: Bool[Array, "B 1 T"],
        bias: Float[Array, "B H T T"] | None = None,
    ) -> Float[Array, "B T D"]:
        heads = self.config.heads
        attention = AttentionConfig(heads, heads, x.shape[-1] // heads, biased=get_args(Projection))
        mlp = MLPConfig(self.config.mlp_width, "gelu", gated=False, bias=True)
        x += OpenAttention(attention, name="attention")(x, visible=visible, bias=bias)
        x = LayerNorm(name="mixer_norm")(x)
        return LayerNorm(name="feed_forward_norm")(x + MLP(mlp, name="mlp")(x))


def embed_audio(
    config: HubertConfig, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
) -> tuple[Float[Array, "B T D"], Int[Array, " B"]]:
    """Compute the first layer's input and its lengths.

    The weights are declared in the calling module.
    """
    x = audio[..., None]
    for index, (taps, stride) in enumerate(zip(config.taps, config.strides, strict=True)):
        x = Conv(config.channels, taps, stride, padding=0, bias=False, name=f"conv_{index}")(x)
        n_valid = (n_valid - taps) // stride + 1
        if index == 0:
            x = ClipNorm(name="clip_norm")(x, n_valid)
        x = gelu(x)
    x = LayerNorm(name="conv_norm")(x)
    x = Dense(config.hidden_size, (None, None), bias=True, name="projection")(x)
    groups = config.position_groups
    positions = Conv(config.hidden_size, config.position_taps, groups=groups, name="positions")
    x += gelu(positions(zero_padding(x, n_valid))[:, : x.shape[1]])
    return LayerNorm(name="norm")(x), n_valid


class Hubert(nn.Module):
    """Encodes samples at 16 kHz to HuBERT's features."""

    config: HubertConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T D"], Int[Array, " B"]]:
        """The mean of all hidden states, the first layer's input included, and their lengths."""
        x, n_valid = embed_audio(self.config, audio, n_valid)
        visible = length_mask(n_valid, x.shape[1])[:, None]
        states = [x]
        for index in range(self.config.num_layers):
            x = HubertLayer(self.config, name=f"layer_{index}")(x, visible)
            states.append(x)
        return jnp.mean(jnp.stack(states), axis=0), n_valid
