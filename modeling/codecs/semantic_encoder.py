"""An encoder that quantizes DAC's acoustic features together with HuBERT's."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling.codecs.dac import DacEncoder, DacEncoderConfig, QuantizerConfig, ResidualQuantizer
from modeling.layers.convolution import Conv
from modeling.models.hubert import Hubert, HubertConfig
from modeling.sequences import zero_padding
from modeling.weights import Dense

BLOCKS = 2
UNITS = 2  # residual units in each block
HUBERT_FRAMES_PER_FRAME = 2


@dataclass(frozen=True)
class SemanticEncoderConfig:
    """The sizes of the two branches and of their quantizer."""

    acoustic: DacEncoderConfig
    hubert: HubertConfig
    quantizer: QuantizerConfig


class SemanticConvs(nn.Module):
    """The residual convolutions that follow HuBERT."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T D"]:
        def conv(name: str, y: Array, taps: int = 3, bias: bool = False) -> Array:
            return Conv(y.shape[-1], taps, bias=bias, name=name)(zero_padding(y, n_valid))

        x = conv("conv_in", x)
        for block in range(BLOCKS):
            for unit in range(UNITS):
                y = conv(f"conv_{block}_{unit}", jax.nn.elu(x))
                x += conv(f"mix_{block}_{unit}", jax.nn.elu(y), taps=1)
            x = conv(f"conv_{block}", x, bias=True)
        return x


class SemanticEncoder(nn.Module):
    """Encodes a clip to frames of codes. It takes the clip at the codec's rate and at 16 kHz."""

    config: SemanticEncoderConfig

    @nn.compact
    def __call__(
        self,
        audio: Float[Array, "B samples"],
        n_valid: Int[Array, " B"],
        audio_16k: Float[Array, "B samples_16k"],
        n_valid_16k: Int[Array, " B"],
    ) -> Int[Array, "B T K"]:
        config = self.config
        acoustic, n_frames = DacEncoder(config.acoustic, name="acoustic")(audio, n_valid)
        features, _ = Hubert(config.hubert, name="hubert")(audio_16k, n_valid_16k)
        semantic = SemanticConvs(name="semantic")(features[:, ::HUBERT_FRAMES_PER_FRAME], n_frames)
        length = min(acoustic.shape[1], semantic.shape[1])  # they differ only in their padding
        joined = jnp.concatenate([acoustic[:, :length], semantic[:, :length]], axis=-1)
        latent = Dense(config.quantizer.width, (None, None), bias=True, name="latent")(joined)
        return ResidualQuantizer(config.quantizer, name="quantizer").encode(latent)
