"""A VAE of windowed causal transformers, whose decoder ends in an inverse STFT."""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from modeling.backbone import Backbone, BackboneState
from modeling.config import BackboneConfig
from modeling.sequences import take_window, zero_padding
from modeling.weights import Dense, parameter

OVERLAP = 4  # a spectrum spans this many strides
MAX_MAGNITUDE = 100


@dataclass(frozen=True)
class SpectralVaeConfig:
    """The sizes of the VAE and its three transformers."""

    encoder: BackboneConfig
    pooler: BackboneConfig
    decoder: BackboneConfig
    latent_width: int
    stride: int  # samples for each position of the transformers
    pooling: int  # positions for each latent
    sample_rate: int

    @property
    def hop(self) -> int:
        return self.stride * self.pooling

    @property
    def lookahead(self) -> int:
        return 1  # the upsampler interpolates towards the next latent

    @property
    def codebooks(self) -> int:
        return self.latent_width

    @property
    def codebook_size(self) -> None:
        return None


class SpectralDecoderState(struct.PyTreeNode):
    """The transformer's state, and what the interpolation and the overlap-add carry over."""

    backbone: BackboneState
    latest: Float[Array, "B 2 L"]  # the last of these has not been decoded yet
    n_seen: Int[Array, " B"]
    # The unfinished sums of the samples and of the squared window, side by side.
    tails: Float[Array, "B OVERLAP-1 2*stride"]


class SpectralDecoder(nn.Module):
    """Decodes latents to samples, as a `Codec`."""

    config: SpectralVaeConfig
    tolerates_tf32: ClassVar[bool] = True

    def setup(self) -> None:
        config = self.config
        size = OVERLAP * config.stride
        self.latent_in = Dense(config.decoder.hidden_size, (None, None), bias=True)
        self.backbone = Backbone(config.decoder)
        self.head = Dense(size + 2, (None, None), bias=True)
        self.taper = parameter(self, "window", (size,), (None,), nn.initializers.ones)

    def __call__(self, frames: Float[Array, "B T L"]) -> Float[Array, "B T*hop"]:
        """Decode whole clips of equal length in one pass."""
        batch, length, _ = frames.shape
        state = self.init_state(batch, length)
        _, samples, _ = self.push(state, frames, jnp.full(batch, length), jnp.ones(batch, bool))
        return samples[:, : length * self.config.hop]

    @nn.nowrap
    def init_state(self, slots: int, capacity: int) -> SpectralDecoderState:
        config = self.config
        return SpectralDecoderState(
            BackboneState.empty(config.decoder, slots, capacity * config.pooling),
            latest=jnp.zeros((slots, 2, config.latent_width), jnp.float32),
            n_seen=jnp.zeros(slots, jnp.int32),
            tails=jnp.zeros((slots, OVERLAP - 1, 2 * config.stride), jnp.float32),
        )

    def push(
        self,
        state: SpectralDecoderState,
        frames: Float[Array, "B T L"],
        n_valid: Int[Array, " B"],
        final: Bool[Array, " B"],
    ) -> tuple[SpectralDecoderState, Float[Array, "B samples"], Int[Array, " B"]]:
        config = self.config
        queue = jnp.concatenate([state.latest, frames], axis=1)
        # Indices into the queue: its oldest and newest real latents, and the first to decode.
        oldest = jnp.maximum(2 - state.n_seen, 0)
        newest = 1 + n_valid
        first = jnp.maximum(oldest, 1)
        n_positions = jnp.maximum(newest - first + final, 0) * config.pooling

        x = self.latent_in(self._upsample(queue, first, oldest, newest))
        self.sow("intermediates", "upsampled", x)
        hidden, backbone = self.backbone(x, state.backbone, n_positions)
        self.sow("intermediates", "hidden", hidden)
        sums = self._overlap_add(self.head(hidden), n_positions)
        sums = sums.at[:, : OVERLAP - 1].add(state.tails)
        audio, weight = jnp.split(sums, 2, axis=-1)
        audio = (audio / jnp.maximum(weight, 1e-11)).reshape(len(frames), -1, 1)

        margin = (OVERLAP - 1) * config.stride // 2  # cut from both ends of the whole clip
        skipped = margin * (state.backbone.length == 0)
        samples = take_window(audio, skipped, audio.shape[1] - margin)[..., 0]
        n_samples = jnp.maximum(n_positions * config.stride + margin * final - skipped, 0)
        latest = take_window(queue, n_valid, 2)
        tails = take_window(sums, n_positions, OVERLAP - 1)
        state = SpectralDecoderState(backbone, latest, state.n_seen + n_valid, tails)
        return state, samples, n_samples

    def _upsample(
        self,
        queue: Float[Array, "B 2+T L"],
        first: Int[Array, " B"],
        oldest: Int[Array, " B"],
        newest: Int[Array, " B"],
    ) -> Float[Array, "B positions L"]:
        """Interpolate linearly from latent `first` on. Beyond the ends, the end latents repeat."""
        pooling = self.config.pooling
        places = (np.arange((queue.shape[1] - 1) * pooling) + 0.5) / pooling - 0.5
        before = first[:, None] + np.floor(places).astype(int)
        after = before + 1

        def latents_at(indices: Int[Array, "B positions"]) -> Float[Array, "B positions L"]:
            indices = jnp.clip(indices, oldest[:, None], newest[:, None])
            return jnp.take_along_axis(queue, indices[..., None], axis=1)

        left, right = latents_at(before), latents_at(after)
        fractions = (places % 1)[:, None].astype(np.float32)
        return left + fractions * (right - left)

    def _overlap_add(
        self, spectra: Float[Array, "B T size+2"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T+OVERLAP-1 2*stride"]:
        """The inverse STFT's sums for each stride: of the samples, and of the squared window."""
        self.sow("intermediates", "spectra", spectra)
        log_magnitude, phase = jnp.split(spectra, 2, axis=-1)
        magnitude = jnp.minimum(jnp.exp(log_magnitude), MAX_MAGNITUDE)
        # FFT libraries differ on an imaginary part in the first and last bins.
        imaginary = (magnitude * jnp.sin(phase)).at[..., (0, -1)].set(0)
        real = magnitude * jnp.cos(phase)
        waves = jnp.fft.irfft(jax.lax.complex(real, imaginary)) * self.taper
        parts = (waves, jnp.broadcast_to(self.taper**2, waves.shape))
        strides = jnp.concatenate(
            [x.reshape(*waves.shape[:2], OVERLAP, -1) for x in parts], axis=-1
        )
        shifted = []
        for shift in range(OVERLAP):
            part = zero_padding(strides[:, :, shift], n_valid)
            shifted.append(jnp.pad(part, ((0, 0), (shift, OVERLAP - 1 - shift), (0, 0))))
        return jnp.sum(jnp.stack(shifted), axis=0)


class SpectralEncoder(nn.Module):
    """Encodes samples to a Gaussian over each latent."""

    config: SpectralVaeConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B T*hop"], n_positions: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T L"], Float[Array, "B T L"]]:
        """The mean and the standard deviation of each latent."""
        config = self.config
        width = config.encoder.hidden_size
        axes = (None, None)
        x = Dense(width, axes, name="samples_in")(audio.reshape(len(audio), -1, config.stride))
        x = Dense(width, axes, bias=True, name="mix")(x)
        self.sow("intermediates", "input", x)
        hidden, _ = Backbone(config.encoder, name="backbone")(x)
        hidden = zero_padding(hidden, n_positions)
        self.sow("intermediates", "hidden", hidden)

        # A learnt row follows each group of positions, and its output stands for the group.
        groups = hidden.reshape(len(audio), -1, config.pooling, width)
        summary = parameter(self, "summary", (1, 1, width), (None,) * 3, nn.initializers.zeros)
        summaries = jnp.broadcast_to(summary, groups[:, :, :1].shape)
        groups = jnp.concatenate([groups, summaries], axis=2)
        pooled, _ = Backbone(config.pooler, name="pooler")(groups.reshape(len(audio), -1, width))
        self.sow("intermediates", "pooled", pooled)
        summaries = pooled.reshape(groups.shape)[:, :, -1]
        moments = Dense(2 * config.latent_width, axes, bias=True, name="out")(summaries)
        mean, scale = jnp.split(moments, 2, axis=-1)
        return mean, jax.nn.softplus(scale) + 1e-4
