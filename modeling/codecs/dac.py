"""The Descript audio codec's networks, which several codecs share with small differences.

Padding is zeroed before each convolution that can reach it, so a padded row gives the samples of an
unpadded one. The two chains are functions, which add their layers to the module that calls them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from modeling.layers.convolution import Conv, Upsample
from modeling.ops.matmul import matmul
from modeling.sequences import append, take_window, zero_padding
from modeling.weights import Dense, fan_in_normal, parameter

DILATIONS, TAPS = (1, 3, 9), 7


@dataclass(frozen=True)
class QuantizerConfig:
    codebooks: int
    codebook_size: int
    width: int
    # Entries of this width are projected to and from `width`. None if they are that wide already.
    entry_width: int | None = None
    by_cosine: bool = False
    first_size: int | None = None  # if the first codebook's differs
    stores_widened: bool = False  # each entry is also stored as it is after its projection

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.first_size or self.codebook_size, *[self.codebook_size] * (self.codebooks - 1))


@dataclass(frozen=True)
class DacConfig:
    quantizer: QuantizerConfig
    sample_rate: int
    channels: int
    strides: tuple[int, ...]
    # The width that the quantizer's output is projected to, if it is projected.
    latent_width: int | None = None
    # The original network loses a step at each odd stride and ends in tanh. Later ones do neither.
    original: bool = False

    @property
    def codebooks(self) -> int:
        return self.quantizer.codebooks

    @property
    def codebook_size(self) -> int:
        return self.quantizer.codebook_size

    @property
    def hop(self) -> int:
        return math.prod(self.strides)

    @property
    def lookahead(self) -> int:
        """How many frames on either side reach a frame's samples."""
        edge, units = TAPS // 2, TAPS // 2 * sum(DILATIONS)
        first, last = -edge, self.hop - 1 + edge
        for stride in reversed(self.strides):
            skip = math.ceil(stride / 2)
            first, last = (first - units + skip) // stride - 1, (last + units + skip) // stride
        return max(-first, last) + edge


class Snake(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "B T C"]) -> Float[Array, "B T C"]:
        alpha = parameter(self, "alpha", (1, x.shape[-1], 1), (None,) * 3, nn.initializers.ones)
        return x + jnp.sin(alpha[0, :, 0] * x) ** 2 / (alpha[0, :, 0] + 1e-9)


class ResidualUnits(nn.Module):
    causal: bool

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T C"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T C"]:
        width = x.shape[-1]
        for index, dilation in enumerate(DILATIONS):
            y = zero_padding(Snake(name=f"snake_{index}")(x), n_valid)
            y = Conv(width, TAPS, dilation=dilation, causal=self.causal, name=f"conv_{index}")(y)
            x += Conv(width, 1, name=f"mix_{index}")(Snake(name=f"mix_snake_{index}")(y))
        return x


class Codebook(nn.Module):
    config: QuantizerConfig
    size: int

    def setup(self) -> None:
        config = self.config
        shape = (self.size, config.entry_width or config.width)
        self.table = parameter(self, "entries", shape, (None, None), fan_in_normal)
        self.narrow = Dense(shape[1], (None, None), bias=True)
        self.widen = Dense(config.width, (None, None), bias=True)
        if config.stores_widened:
            wide = (self.size, config.width)
            self.widened = parameter(self, "vectors", wide, (None, None), fan_in_normal)

    def __call__(self, codes: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        codes = jnp.minimum(codes, self.size - 1)
        if self.config.stores_widened:
            return self.widened[codes]
        return self.widen(self.table[codes]) if self.config.entry_width else self.table[codes]

    def nearest(self, x: Float[Array, "B T D"]) -> Int[Array, "B T"]:
        closeness = matmul(self.narrow(x) if self.config.entry_width else x, self.table)
        lengths = jnp.linalg.norm(self.table, axis=-1)
        if self.config.by_cosine:
            return jnp.argmax(closeness / lengths.clip(1e-12), axis=-1)
        return jnp.argmax(2 * closeness - lengths**2, axis=-1)


class ResidualQuantizer(nn.Module):
    config: QuantizerConfig

    def setup(self) -> None:
        self.codebook = [Codebook(self.config, size) for size in self.config.sizes]

    def __call__(self, frames: Int[Array, "B T K"]) -> Float[Array, "B T D"]:
        return jnp.stack([book(frames[..., k]) for k, book in enumerate(self.codebook)]).sum(0)

    def encode(self, x: Float[Array, "B T D"]) -> Int[Array, "B T K"]:
        codes = []
        for book in self.codebook:
            codes.append(book.nearest(x))
            x -= book(codes[-1])
        return jnp.stack(codes, axis=-1)


def upsample_to_samples(
    x: Float[Array, "B T D"],
    n_valid: Int[Array, " B"],
    channels: int,
    strides: tuple[int, ...],
    *,
    causal: bool = False,
    loses_steps: bool = False,
) -> tuple[Float[Array, "B samples"], Int[Array, " B"]]:
    x = Conv(channels, TAPS, causal=causal, name="conv_in")(zero_padding(x, n_valid))
    for index, stride in enumerate(strides):
        x = zero_padding(Snake(name=f"snake_{index}")(x), n_valid)
        skip = 0 if causal else math.ceil(stride / 2)
        x = Upsample(x.shape[-1] // 2, stride, 2 * stride, skip, name=f"resample_{index}")(x)
        n_valid = jnp.maximum(n_valid * stride - loses_steps * (stride % 2), 0)
        x = ResidualUnits(causal, name=f"units_{index}")(x, n_valid)
    x = zero_padding(Snake(name="snake_out")(x), n_valid)
    return Conv(1, TAPS, causal=causal, name="conv_out")(x)[..., 0], n_valid


class WindowState(struct.PyTreeNode):
    """The newest frames: `n_spoken` that serve as context, then those that await theirs."""

    frames: Int[Array, "B 2*lookahead K"]
    n_kept: Int[Array, " B"]
    n_spoken: Int[Array, " B"]


class DacDecoder(nn.Module):
    config: DacConfig

    @nn.compact
    def __call__(
        self, frames: Int[Array, "B T K"], n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T*hop"], Int[Array, " B"]]:
        """Decode whole clips. Returns the samples, and how many of them count."""
        config = self.config
        x = ResidualQuantizer(config.quantizer, name="quantizer")(frames)
        if config.latent_width:
            x = Dense(config.latent_width, (None, None), bias=True, name="latent")(x)
        samples, n_valid = upsample_to_samples(
            x, n_valid, config.channels, config.strides, loses_steps=config.original
        )
        return jnp.tanh(samples) if config.original else samples, n_valid

    @nn.nowrap
    def init_state(self, slots: int, capacity: int) -> WindowState:
        frames = jnp.zeros((slots, 2 * self.config.lookahead, self.config.codebooks), jnp.int32)
        return WindowState(frames, jnp.zeros(slots, jnp.int32), jnp.zeros(slots, jnp.int32))

    def push(
        self,
        state: WindowState,
        frames: Int[Array, "B T K"],
        n_valid: Int[Array, " B"],
        final: Bool[Array, " B"],
    ) -> tuple[WindowState, Float[Array, "B samples"], Int[Array, " B"]]:
        reach, hop = self.config.lookahead, self.config.hop
        window, n_frames = append(state.frames, state.n_kept, frames), state.n_kept + n_valid
        samples, n_samples = self(window, n_frames)
        n_settled = jnp.maximum(n_frames - reach, state.n_spoken)
        n_new = jnp.where(final, n_samples, n_settled * hop) - state.n_spoken * hop
        new = take_window(samples[..., None], state.n_spoken * hop, (frames.shape[1] + reach) * hop)

        dropped = jnp.maximum(n_settled - reach, 0)
        kept = take_window(window, dropped, 2 * reach)
        return WindowState(kept, n_frames - dropped, n_settled - dropped), new[..., 0], n_new


@dataclass(frozen=True)
class DacEncoderConfig:
    channels: int
    strides: tuple[int, ...]
    latent_width: int

    def frames_in(self, samples: int) -> int:
        for stride in self.strides:
            samples = (samples + stride % 2) // stride
        return samples


def downsample_to_latents(
    audio: Float[Array, "B samples"],
    n_valid: Int[Array, " B"],
    config: DacEncoderConfig,
    *,
    causal: bool = False,
    middle: Callable[[Array], Array] = lambda x: x,
) -> tuple[Float[Array, "B T D"], Int[Array, " B"]]:
    """`middle` runs after the last block."""
    x = zero_padding(audio[..., None], n_valid)
    x = Conv(config.channels, TAPS, causal=causal, name="conv_in")(x)
    for index, stride in enumerate(config.strides):
        x = ResidualUnits(causal, name=f"units_{index}")(x, n_valid)
        x = zero_padding(Snake(name=f"snake_{index}")(x), n_valid)
        padding, name = math.ceil(stride / 2), f"resample_{index}"
        x = Conv(2 * x.shape[-1], 2 * stride, stride, padding=padding, causal=causal, name=name)(x)
        n_valid = (n_valid + stride % 2) // stride
    x = zero_padding(Snake(name="snake_out")(middle(x)), n_valid)
    return Conv(config.latent_width, 3, causal=causal, name="conv_out")(x), n_valid


class DacEncoder(nn.Module):
    config: DacEncoderConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T D"], Int[Array, " B"]]:
        return downsample_to_latents(audio, n_valid, self.config)


class DacQuantizingEncoder(nn.Module):
    """From samples to codes."""

    encoder_config: DacEncoderConfig
    quantizer_config: QuantizerConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
    ) -> Int[Array, "B T K"]:
        latent, _ = DacEncoder(self.encoder_config, name="encoder")(audio, n_valid)
        return ResidualQuantizer(self.quantizer_config, name="quantizer").encode(latent)
