"""Sounds: four tokens a frame, one for each codebook of XCodec in turn."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from audex_jax.checkpoint.architectures.dac import decoder_names
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network, ints
from audex_jax.checkpoint.tensors import SafeTensors
from modeling.codecs import CodecConfig
from modeling.codecs.dac import DacConfig, DacDecoder, QuantizerConfig
from sampling.heads.token import TokenHead, is_among
from sampling.settings import Settings

XCODEC = "hf-audio/xcodec-hubert-general-balanced"
MODEL_TYPE = "xcodec"
CODEBOOKS = 4
MAX_TOKENS = 4_000
MAX_FRAMES = 500
# The encoding half, and the codebooks that Audex never writes.
UNUSED = ("acoustic_encoder.*", "*semantic*", "fc.*", "fc1.*", "quantizer.*")


@dataclass(frozen=True)
class SoundHead(TokenHead):
    """Allows only the codes of the codebook whose turn it is, or the end between frames."""

    samples_only_codes = True

    def masked(self, settings: Settings, step: Int[Array, " B"]) -> Bool[Array, "B V"]:
        ids = jnp.arange(self.lm.vocab_size)
        turn = step[:, None] % CODEBOOKS
        in_turn = (ids - self.codes.start) // (len(self.codes) // CODEBOOKS) == turn
        may_end = (turn == 0) & (step >= jnp.maximum(settings.min_steps, 1))[:, None]
        is_end = is_among(ids, self.audio_end)
        return ~jnp.where(step[:, None] >= MAX_TOKENS, is_end, in_turn | (is_end & may_end))


def read_config(file: ConfigFile) -> DacConfig:
    file.choice("model_type", (MODEL_TYPE,))
    acoustic = file.section("acoustic_model_config")
    latent_width = acoustic.size("hidden_size")
    both_halves = latent_width + file.section("semantic_model_config").size("hidden_size", 768)
    width = file.size("codebook_dim", both_halves)
    return DacConfig(
        QuantizerConfig(CODEBOOKS, file.size("codebook_size"), width),
        sample_rate=file.size("sample_rate", 16_000),
        channels=acoustic.size("decoder_hidden_size"),
        strides=acoustic.sizes("upsampling_ratios"),
        latent_width=latent_width,
    )


def network(repository: Repository, config: CodecConfig) -> Network:
    assert isinstance(config, DacConfig)
    inputs = (ints(1, 1, CODEBOOKS), ints(1))
    names = decoder_names("", CODEBOOKS, len(config.strides))
    return Network(DacDecoder(config), inputs, names, lambda: SafeTensors(repository), UNUSED)
