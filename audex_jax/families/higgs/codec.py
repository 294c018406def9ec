"""The codec inside Higgs's weight file. The release has no config for it, so its sizes are here."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples, resample
from audex_jax.checkpoint.architectures import dac
from audex_jax.checkpoint.architectures.hubert import hubert_names
from audex_jax.checkpoint.names import NameTable, convolutions, linears, under
from audex_jax.checkpoint.network import Network, OpenTensors, floats, ints
from audex_jax.common.sizes import padded, round_up
from audex_jax.families.batching import apply_in_batches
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
HUBERT_RATE = 16_000
# In samples at that rate.
HUBERT_MARGIN = 160
HUBERT_HOP = 320
HUBERT_WINDOW = 400

FRAME_BUCKET = 32

# Each network checks the tensors that it needs, and leaves alone the many that belong to others.
UNUSED = ("*",)


def config_for(codebooks: int, codebook_size: int) -> DacConfig:
    """The released codec, with the language model's count and size of codebooks."""
    quantizer = replace(RELEASED.quantizer, codebooks=codebooks, codebook_size=codebook_size)
    return replace(RELEASED, quantizer=quantizer)


def decoder_network(config: CodecConfig, tensors: OpenTensors) -> Network:
    assert isinstance(config, DacConfig)
    names = dac.decoder_names(PREFIX, config.codebooks, len(STRIDES))
    inputs = (ints(1, 1, config.codebooks), ints(1))
    return Network(DacDecoder(config), inputs, names, tensors, unused=UNUSED)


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
    clip = (floats(1, config.sample_rate), ints(1))  # its samples, and their count
    inputs = (*clip, *clip)  # for the acoustic encoder, and for HuBERT
    return Network(module, inputs, names, tensors, unused=UNUSED)


def encode(clips: Sequence[Samples], module: SemanticEncoder, params: Params) -> list[Frames]:
    """The codes of each clip."""
    inputs, counts = zip(*map(_encoder_inputs, clips), strict=True)
    codes = apply_in_batches(module, params, inputs)
    return [clip_codes[:count] for clip_codes, count in zip(codes, counts, strict=True)]


def _encoder_inputs(samples: Samples) -> tuple[tuple[Samples, int, Samples, int], int]:
    """A clip at both rates, each padded and with its length, and the number of its frames."""
    rate = RELEASED.sample_rate
    hop = RELEASED.hop
    acoustic = padded(samples, max(len(samples), rate))  # upstream takes a second at least
    semantic = np.pad(resample(acoustic, rate, HUBERT_RATE, "sinc"), HUBERT_MARGIN)
    hubert_frames = (len(semantic) - HUBERT_WINDOW) // HUBERT_HOP + 1
    count = math.ceil(hubert_frames / 2)
    if ACOUSTIC.frames_in(len(acoustic)) != count:
        acoustic = np.pad(acoustic, hop // 2)

    padded_count = round_up(count + 2, FRAME_BUCKET)
    inputs = (
        padded(acoustic, padded_count * hop),
        len(acoustic),
        padded(semantic, padded_count * 2 * HUBERT_HOP),
        len(semantic),
    )
    return inputs, count


def _semantic_names(prefix: str) -> NameTable:
    convs = {"conv_in": "conv"}
    for block in range(semantic_encoder.BLOCKS):
        convs[f"conv_{block}"] = f"conv_blocks.{block}.conv"
        for unit in range(semantic_encoder.UNITS):
            at = f"conv_blocks.{block}.res_units.{unit}"
            convs |= {f"conv_{block}_{unit}": f"{at}.conv1", f"mix_{block}_{unit}": f"{at}.conv2"}
    return convolutions(prefix, **convs)
