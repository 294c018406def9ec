"""X-Codec2's encoder: w2v-BERT and a convolutional network, joined by scalar quantization (FSQ).

Everything is masked, so that a padded clip gives the codes of an unpadded one.
"""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.layers.convolution import Conv
from modeling.models.conformer import Conformer, ConformerConfig
from modeling.sequences import zero_padding
from modeling.weights import Dense, parameter

DILATIONS = (1, 3, 9)
FILTER_TAPS = 12

Signal = Float[Array, "B T C"]
Lengths = Int[Array, " B"]


@dataclass(frozen=True)
class Xcodec2Config:
    """The encoder's sizes. `levels` are those of the scalar quantizer, one for each digit."""

    semantic: ConformerConfig
    channels: int
    strides: tuple[int, ...]
    latent_width: int
    levels: tuple[int, ...]

    @property
    def hop(self) -> int:
        return math.prod(self.strides)


def half_band_filter() -> Float[np.ndarray, " taps"]:
    """BigVGAN's low-pass: a sinc under a Kaiser window, for a transition band of 0.3."""
    decibels = 2.285 * (FILTER_TAPS // 2 - 1) * math.pi * 4 * 0.3 + 7.95
    times = np.arange(FILTER_TAPS) - (FILTER_TAPS - 1) / 2
    taps = np.kaiser(FILTER_TAPS, 0.1102 * (decibels - 8.7)) * np.sinc(times / 2)
    return (taps / taps.sum()).astype(np.float32)


def _pad_with_edges(x: Signal, n_valid: Lengths, margin: int) -> Signal:
    """Pad each row by repeating its first and last valid steps `margin` times."""
    places = jnp.clip(jnp.arange(-margin, x.shape[1] + margin), 0, n_valid[:, None] - 1)
    return jax.vmap(lambda row, indices: row[indices])(x, places)


class SmoothSnake(nn.Module):
    """SnakeBeta at twice the sample rate, so that its harmonics do not alias."""

    @nn.compact
    def __call__(self, x: Signal, n_valid: Lengths) -> Signal:
        batch, length, channels = x.shape
        taps = half_band_filter()
        alpha, beta = (
            jnp.exp(parameter(self, name, (channels,), (None,), nn.initializers.zeros))
            for name in ("alpha", "beta")
        )

        # Upsample by two: the even and the odd samples each meet half of the filter's taps.
        x = _pad_with_edges(x, n_valid, 3)
        even = sum(2 * taps[11 - 2 * n] * x[:, n : n + length] for n in range(6))
        odd = sum(2 * taps[10 - 2 * n] * x[:, n + 1 : n + 1 + length] for n in range(6))
        y = jnp.stack([even, odd], axis=2).reshape(batch, 2 * length, channels)

        y += jnp.sin(alpha * y) ** 2 / (beta + 1e-9)

        # Low-pass, and keep every second sample.
        y = _pad_with_edges(y, 2 * n_valid, 5)
        smooth = sum(taps[n] * y[:, n : n + 2 * length - 1 : 2] for n in range(FILTER_TAPS))
        return zero_padding(jnp.asarray(smooth), n_valid)


class AcousticEncoder(nn.Module):
    """The convolutional branch, from samples to a latent for each frame."""

    config: Xcodec2Config

    @nn.compact
    def __call__(self, audio: Float[Array, "B samples"], n_valid: Lengths) -> Signal:
        x = Conv(self.config.channels, 7, name="conv_in")(audio[..., None])
        for block, stride in enumerate(self.config.strides):
            width = x.shape[-1]
            for unit, dilation in enumerate(DILATIONS):
                y = SmoothSnake(name=f"first_{block}_{unit}")(x, n_valid)
                y = Conv(width, 7, dilation=dilation, name=f"conv_{block}_{unit}")(y)
                y = SmoothSnake(name=f"second_{block}_{unit}")(y, n_valid)
                x += Conv(width, 1, name=f"mix_{block}_{unit}")(y)
            x = SmoothSnake(name=f"snake_{block}")(x, n_valid)
            padding = math.ceil(stride / 2)
            x = Conv(2 * width, 2 * stride, stride, padding=padding, name=f"down_{block}")(x)
            n_valid = n_valid // stride
        x = SmoothSnake(name="snake_out")(x, n_valid)
        return Conv(self.config.latent_width, 3, name="conv_out")(x)


class Xcodec2Encoder(nn.Module):
    """Encodes a clip and its w2v-BERT input features to a code for each frame."""

    config: Xcodec2Config

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B T*hop"], features: Float[Array, "B T F"], n_valid: Lengths
    ) -> Int[Array, "B T"]:
        config = self.config
        levels = np.array(config.levels)

        def conv(index: int, x: Signal) -> Signal:
            layer = Conv(x.shape[-1], 3, bias=index in (2, 3), name=f"adapter_{index}")
            return layer(zero_padding(x, n_valid))

        x = Conformer(config.semantic, name="semantic")(features, n_valid)
        x = jax.nn.relu(conv(1, x))
        x += conv(3, jax.nn.relu(conv(2, x)))
        semantic = conv(4, x)
        acoustic = AcousticEncoder(config, name="acoustic")(audio, n_valid * config.hop)
        x = jnp.concatenate([semantic, acoustic], axis=-1)
        x = Dense(x.shape[-1], (None, None), bias=True, name="latent")(x)
        x = Dense(len(levels), (None, None), bias=True, name="project")(x)
        self.sow("intermediates", "latents", x)

        half_range = (levels - 1) * 1.001 / 2
        offset = (1 - levels % 2) / 2
        for _ in range(2):  # the published weights were trained with the bound applied twice
            x = jnp.tanh(x + np.arctanh(offset / half_range)) * half_range - offset
        digits = jnp.round(x).astype(jnp.int32) + levels // 2
        place_values = np.cumprod(levels) // levels
        return jnp.sum(digits * place_values, axis=-1)
