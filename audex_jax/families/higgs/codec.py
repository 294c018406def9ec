"""The codec inside Higgs's weight file. The release has no config for it, so its sizes are here."""

import math
from dataclasses import replace

import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import resample
from audex_jax.backend.programs import apply_module
from audex_jax.checkpoint.architectures import dac
from audex_jax.checkpoint.architectures.hubert import hubert_names
from audex_jax.checkpoint.names import NameTable, convolutions, linears, under
from audex_jax.checkpoint.network import Network, OpenTensors, floats, ints
from audex_jax.common.sizes import padded, round_up
from modeling.codecs import CodecConfig, semantic_encoder
from modeling.codecs.dac import DacConfig, DacDecoder, DacEncoderConfig, QuantizerConfig
from modeling.codecs.semantic_encoder import SemanticEncoder, SemanticEncoderConfig
from modeling.models.hubert import HubertConfig
from modeling.weights import Params

PREFIX = "tied.embedding.modality_embeddings.0.model."
STRIDES = (8, 5, 4, 2, 3)
RELEASED = DacConfig(
    QuantizerConfig(codebooks=8, codebook_size=1024, width=1024, entry_width=64),
    sample_rate=24_000,
    channels=1024,
    strides=STRIDES,
    latent_width=256,
)
ACOUSTIC = DacEncoderConfig(channels=64, strides=STRIDES, latent_width=256)
HUBERT_RATE, HUBERT_MARGIN, HUBERT_HOP, HUBERT_WINDOW = 16_000, 160, 320, 400
FRAME_BUCKET = 32

# Each network checks its own tensors, and leaves alone the many that belong to others.
OTHERS = ("*",)


def config_for(codebooks: int, codebook_size: int) -> DacConfig:
    quantizer = replace(RELEASED.quantizer, codebooks=codebooks, codebook_size=codebook_size)
    return replace(RELEASED, quantizer=quantizer)


def decoder_network(config: CodecConfig, tensors: OpenTensors) -> Network:
    assert isinstance(config, DacConfig)
    names = dac.decoder_names(PREFIX, config.codebooks, len(STRIDES))
    inputs = (ints(1, 1, config.codebooks), ints(1))
    return Network(DacDecoder(config), inputs, names, tensors, OTHERS)


def encoder_network(config: CodecConfig, tensors: OpenTensors) -> Network:
    assert isinstance(config, DacConfig)
    hubert = HubertConfig()
    names = {
        **under("acoustic", dac.network_names(f"{PREFIX}acoustic_encoder.", len(STRIDES), "conv1")),
        **under("hubert", hubert_names(hubert, f"{PREFIX}semantic_model.")),
        **under("semantic", _semantic_names(f"{PREFIX}encoder_semantic.")),
        **linears(PREFIX, latent="fc"),
        **dac.quantizer_names(PREFIX, config.codebooks),
    }
    module = SemanticEncoder(SemanticEncoderConfig(ACOUSTIC, hubert, config.quantizer))
    clip = (floats(1, config.sample_rate), ints(1))
    return Network(module, clip * 2, names, tensors, OTHERS)


def encode(samples: Samples, module: SemanticEncoder, params: Params) -> Frames:
    rate, hop = RELEASED.sample_rate, RELEASED.hop
    samples = padded(samples, max(len(samples), rate))  # upstream takes a second at least
    semantic = np.pad(resample(samples, rate, HUBERT_RATE, "sinc"), HUBERT_MARGIN)
    count = math.ceil(((len(semantic) - HUBERT_WINDOW) // HUBERT_HOP + 1) / 2)
    if ACOUSTIC.frames_in(len(samples)) != count:
        samples = np.pad(samples, hop // 2)

    room = round_up(count + 2, FRAME_BUCKET)
    inputs = []
    for audio, size in ((samples, room * hop), (semantic, room * 2 * HUBERT_HOP)):
        inputs += [padded(audio, size)[None], np.array([len(audio)], np.int32)]
    return np.asarray(apply_module(module, params, *inputs))[0, :count]


def _semantic_names(prefix: str) -> NameTable:
    convs = {"conv_in": "conv"}
    for block in range(semantic_encoder.BLOCKS):
        convs[f"conv_{block}"] = f"conv_blocks.{block}.conv"
        for unit in range(semantic_encoder.UNITS):
            at = f"conv_blocks.{block}.res_units.{unit}"
            convs |= {f"conv_{block}_{unit}": f"{at}.conv1", f"mix_{block}_{unit}": f"{at}.conv2"}
    return convolutions(prefix, **convs)
