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

DILATIONS = (1, 3, 9)
TAPS = 7


@dataclass(frozen=True)
class QuantizerConfig:
    """The sizes of a residual vector quantizer (RVQ)."""

    codebooks: int
    codebook_size: int
    width: int
    # Entries of this width are projected to and from `width`. None if they are that wide already.
    entry_width: int | None = None
    by_cosine: bool = False  # find the nearest entry by cosine similarity, not by distance
    first_size: int | None = None  # if the first codebook's differs
    stores_widened: bool = False  # each entry is also stored as it is after its projection

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of entries in each codebook."""
        later_sizes = [self.codebook_size] * (self.codebooks - 1)
        return (self.first_size or self.codebook_size, *later_sizes)


@dataclass(frozen=True)
class DacConfig:
    """The sizes of the decoder and its quantizer."""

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
        conv_reach = TAPS // 2
        units_reach = conv_reach * sum(DILATIONS)
        # Follow a frame's first and last samples back through the layers.
        first = -conv_reach
        last = self.hop - 1 + conv_reach
        for stride in reversed(self.strides):
            skip = math.ceil(stride / 2)
            first = (first - units_reach + skip) // stride - 1
            last = (last + units_reach + skip) // stride
        return max(-first, last) + conv_reach


class Snake(nn.Module):
    """The periodic activation `x + sin(alpha * x) ** 2 / alpha`, with an alpha for each channel."""

    @nn.compact
    def __call__(self, x: Float[Array, "B T C"]) -> Float[Array, "B T C"]:
        alpha = parameter(self, "alpha", (1, x.shape[-1], 1), (None,) * 3, nn.initializers.ones)
        return x + jnp.sin(alpha[0, :, 0] * x) ** 2 / (alpha[0, :, 0] + 1e-9)


class ResidualUnits(nn.Module):
    """Three residual units, one for each dilation."""

    causal: bool

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T C"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T C"]:
        width = x.shape[-1]
        for index, dilation in enumerate(DILATIONS):
            y = zero_padding(Snake(name=f"snake_{index}")(x), n_valid)
            y = Conv(width, TAPS, dilation=dilation, causal=self.causal, name=f"conv_{index}")(y)
            y = Snake(name=f"mix_snake_{index}")(y)
            x += Conv(width, 1, name=f"mix_{index}")(y)
        return x


class Codebook(nn.Module):
    """One codebook of the quantizer. Calling it gives the vectors of some codes."""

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
        entries = self.table[codes]
        return self.widen(entries) if self.config.entry_width else entries

    def nearest(self, x: Float[Array, "B T D"]) -> Int[Array, "B T"]:
        """The code of the entry that is nearest to each vector."""
        if self.config.entry_width:
            x = self.narrow(x)
        products = matmul(x, self.table)
        norms = jnp.linalg.norm(self.table, axis=-1)
        if self.config.by_cosine:
            return jnp.argmax(products / norms.clip(1e-12), axis=-1)
        return jnp.argmax(2 * products - norms**2, axis=-1)


class ResidualQuantizer(nn.Module):
    """Codebooks that each quantize what the earlier ones left. Calling it decodes frames."""

    config: QuantizerConfig

    def setup(self) -> None:
        self.codebook = [Codebook(self.config, size) for size in self.config.sizes]

    def __call__(self, frames: Int[Array, "B T K"]) -> Float[Array, "B T D"]:
        vectors = [book(frames[..., index]) for index, book in enumerate(self.codebook)]
        return jnp.stack(vectors).sum(0)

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
    """Run the decoder's convolutions. Returns the samples, and how many of them count."""
    x = Conv(channels, TAPS, causal=causal, name="conv_in")(zero_padding(x, n_valid))
    for index, stride in enumerate(strides):
        x = zero_padding(Snake(name=f"snake_{index}")(x), n_valid)
        skip = 0 if causal else math.ceil(stride / 2)
        upsample = Upsample(
            x.shape[-1] // 2, stride, taps=2 * stride, skip=skip, name=f"resample_{index}"
        )
        x = upsample(x)
        lost_steps = stride % 2 if loses_steps else 0
        n_valid = jnp.maximum(n_valid * stride - lost_steps, 0)
        x = ResidualUnits(causal, name=f"units_{index}")(x, n_valid)
    x = zero_padding(Snake(name="snake_out")(x), n_valid)
    return Conv(1, TAPS, causal=causal, name="conv_out")(x)[..., 0], n_valid


class WindowState(struct.PyTreeNode):
    """The newest frames: those that serve as context, then those that await their lookahead."""

    frames: Int[Array, "B 2*lookahead K"]
    n_kept: Int[Array, " B"]  # how many of `frames` count
    n_spoken: Int[Array, " B"]  # how many of those are decoded already, and serve only as context


class DacDecoder(nn.Module):
    """Decodes frames of codes to samples, as a `Codec`. A stream decodes overlapping windows."""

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
        if config.original:
            samples = jnp.tanh(samples)
        return samples, n_valid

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
        lookahead, hop = self.config.lookahead, self.config.hop
        window = append(state.frames, state.n_kept, frames)
        n_frames = state.n_kept + n_valid
        samples, n_samples = self(window, n_frames)

        n_ready = jnp.maximum(n_frames - lookahead, state.n_spoken)
        n_new = jnp.where(final, n_samples, n_ready * hop) - state.n_spoken * hop
        max_new = (frames.shape[1] + lookahead) * hop
        new_samples = take_window(samples[..., None], state.n_spoken * hop, max_new)

        n_dropped = jnp.maximum(n_ready - lookahead, 0)
        state = WindowState(
            frames=take_window(window, n_dropped, 2 * lookahead),
            n_kept=n_frames - n_dropped,
            n_spoken=n_ready - n_dropped,
        )
        return state, new_samples[..., 0], n_new


@dataclass(frozen=True)
class DacEncoderConfig:
    """The sizes of the encoder."""

    channels: int
    strides: tuple[int, ...]
    latent_width: int

    def frames_in(self, samples: int) -> int:
        """How many frames the encoder makes of so many samples."""
        for stride in self.strides:
            samples = (samples + stride % 2) // stride
        return samples


def downsample_to_latents(
    audio: Float[Array, "B samples"],
    n_valid: Int[Array, " B"],
    config: DacEncoderConfig,
    *,
    causal: bool = False,
    after_blocks: Callable[[Array], Array] = lambda x: x,
) -> tuple[Float[Array, "B T D"], Int[Array, " B"]]:
    """Run the encoder's convolutions. Returns the latents, and how many of them count.

    `after_blocks` runs between the last block and the output layer.
    """
    x = zero_padding(audio[..., None], n_valid)
    x = Conv(config.channels, TAPS, causal=causal, name="conv_in")(x)
    for index, stride in enumerate(config.strides):
        x = ResidualUnits(causal, name=f"units_{index}")(x, n_valid)
        x = zero_padding(Snake(name=f"snake_{index}")(x), n_valid)
        downsample = Conv(
            2 * x.shape[-1],
            taps=2 * stride,
            stride=stride,
            padding=math.ceil(stride / 2),
            causal=causal,
            name=f"resample_{index}",
        )
        x = downsample(x)
        n_valid = (n_valid + stride % 2) // stride
    x = zero_padding(Snake(name="snake_out")(after_blocks(x)), n_valid)
    return Conv(config.latent_width, 3, causal=causal, name="conv_out")(x), n_valid


class DacEncoder(nn.Module):
    """Encodes samples to continuous latents."""

    config: DacEncoderConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T D"], Int[Array, " B"]]:
        return downsample_to_latents(audio, n_valid, self.config)


class DacQuantizingEncoder(nn.Module):
    """Encodes samples to frames of codes."""

    encoder_config: DacEncoderConfig
    quantizer_config: QuantizerConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
    ) -> Int[Array, "B T K"]:
        latent, _ = DacEncoder(self.encoder_config, name="encoder")(audio, n_valid)
        return ResidualQuantizer(self.quantizer_config, name="quantizer").encode(latent)
