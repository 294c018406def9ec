"""DAC made causal, with windowed transformers and a fourfold resampling around its quantizer."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from modeling.backbone import Backbone, BackboneState
from modeling.codecs.dac import (
    DacEncoderConfig,
    QuantizerConfig,
    ResidualQuantizer,
    downsample_to_latents,
    upsample_to_samples,
)
from modeling.config import BackboneConfig, MLPConfig
from modeling.layers.convolution import Conv, Upsample
from modeling.layers.mlp import MLP
from modeling.layers.norms import LayerNorm
from modeling.sequences import append, take_window
from modeling.weights import parameter

HALVINGS = 2
CONTEXT_FRAMES = 10  # the convolutions after the transformer reach back 9.2 frames


@dataclass(frozen=True)
class CausalDacConfig:
    """The sizes of the encoder, the quantizer, the decoder and their three transformers."""

    quantizer: QuantizerConfig
    encoder: DacEncoderConfig
    encoder_stack: BackboneConfig
    before_quantizer: BackboneConfig
    after_quantizer: BackboneConfig
    channels: int
    sample_rate: int

    @property
    def strides(self) -> tuple[int, ...]:
        return self.encoder.strides[::-1]

    @property
    def hop(self) -> int:
        return math.prod(self.strides) * 2**HALVINGS

    @property
    def lookahead(self) -> int:
        return 0

    @property
    def codebooks(self) -> int:
        return self.quantizer.codebooks

    @property
    def codebook_size(self) -> int:
        return max(self.quantizer.sizes)


class ConvNeXt(nn.Module):
    """A causal ConvNeXt block: a depthwise convolution, a norm and an MLP."""

    @nn.compact
    def __call__(self, x: Float[Array, "B T C"]) -> Float[Array, "B T C"]:
        width = x.shape[-1]
        y = Conv(width, 7, groups=width, causal=True, name="conv")(x)
        y = LayerNorm(1e-6, name="norm")(y)
        y = MLP(MLPConfig(4 * width, "gelu", gated=False, bias=True), name="mlp")(y)
        return x + parameter(self, "scale", (width,), (None,), nn.initializers.ones) * y


class CausalDacState(struct.PyTreeNode):
    """The transformer's state, and the context that the convolutions after it need."""

    backbone: BackboneState
    context: Float[Array, "B CONTEXT_FRAMES D"]  # the transformer's last outputs
    n_context: Int[Array, " B"]


class CausalDacDecoder(nn.Module):
    """Decodes frames of codes to samples, as a `Codec`."""

    config: CausalDacConfig

    def __call__(self, frames: Int[Array, "B T K"]) -> Float[Array, "B T*hop"]:
        """Decode whole clips of equal length in one pass."""
        batch, length, _ = frames.shape
        state = self.init_state(batch, length)
        _, samples, _ = self.push(state, frames, jnp.full(batch, length), jnp.ones(batch, bool))
        return samples

    @nn.nowrap
    def init_state(self, slots: int, capacity: int) -> CausalDacState:
        stack = self.config.after_quantizer
        context = jnp.zeros((slots, CONTEXT_FRAMES, stack.hidden_size), jnp.float32)
        backbone = BackboneState.empty(stack, slots, capacity)
        return CausalDacState(backbone, context, jnp.zeros(slots, jnp.int32))

    @nn.compact
    def push(
        self,
        state: CausalDacState,
        frames: Int[Array, "B T K"],
        n_valid: Int[Array, " B"],
        final: Bool[Array, " B"],
    ) -> tuple[CausalDacState, Float[Array, "B samples"], Int[Array, " B"]]:
        config = self.config
        x = ResidualQuantizer(config.quantizer, name="quantizer")(frames)
        stack = Backbone(config.after_quantizer, name="stack")
        hidden, backbone = stack(x, state.backbone, n_valid)
        window = append(state.context, state.n_context, hidden)
        n_window = state.n_context + n_valid

        x = window
        for index in range(HALVINGS):
            x = Upsample(x.shape[-1], stride=2, taps=2, name=f"double_{index}")(x)
            x = ConvNeXt(name=f"refine_{index}")(x)
        samples, _ = upsample_to_samples(
            x, n_window * 2**HALVINGS, config.channels, config.strides, causal=True
        )
        samples = jnp.tanh(samples)[..., None]
        new_samples = take_window(
            samples, state.n_context * config.hop, frames.shape[1] * config.hop
        )

        n_dropped = jnp.maximum(n_window - CONTEXT_FRAMES, 0)
        context = take_window(window, n_dropped, CONTEXT_FRAMES)
        state = CausalDacState(backbone, context, n_window - n_dropped)
        return state, new_samples[..., 0], n_valid * config.hop


class CausalDacEncoder(nn.Module):
    """Encodes samples to frames of codes."""

    config: CausalDacConfig

    @nn.compact
    def __call__(self, audio: Float[Array, "B T*hop"]) -> Int[Array, "B T K"]:
        config = self.config
        stack = Backbone(config.encoder_stack, name="encoder_stack")
        n_valid = jnp.full(len(audio), audio.shape[1])
        x, _ = downsample_to_latents(
            audio, n_valid, config.encoder, causal=True, after_blocks=lambda x: stack(x)[0]
        )
        for index in range(HALVINGS):
            x = Conv(x.shape[-1], 2, stride=2, causal=True, name=f"halve_{index}")(x)
            x = ConvNeXt(name=f"refine_{index}")(x)
        x, _ = Backbone(config.before_quantizer, name="stack")(x)
        return ResidualQuantizer(config.quantizer, name="quantizer").encode(x)
