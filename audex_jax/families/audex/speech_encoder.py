"""X-Codec2's encoder, which makes the codes that Audex speaks. NVIDIA does not bundle it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples
from audex_jax.audio.speaker_embedding import filter_banks
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository, open_pinned
from audex_jax.checkpoint.names import NameTable, Source, convolutions, linears, norms, under
from audex_jax.checkpoint.network import Network, floats, ints
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.common.sizes import bucket, padded, round_up
from audex_jax.families.batching import apply_in_batches
from modeling.codecs.xcodec2 import DILATIONS, Xcodec2Config, Xcodec2Encoder
from modeling.models.conformer import ConformerConfig
from modeling.weights import Params

XCODEC2 = "HKUSTAudio/xcodec2-hf"
COMMIT = "64bd034d12d441299cdd535b15c33efd6ccdf252"
MODEL_TYPE = "xcodec2"
LEVELS = (4,) * 8
STRIDES = (2, 2, 4, 4, 5)
MEL_BANDS = 80
HOP = 320
UNUSED = ("acoustic_decoder.*", "quantizer.project_out.*")


def open_release() -> Repository:
    """Open the published X-Codec2 at its pinned commit."""
    return open_pinned(XCODEC2, COMMIT, "codec", XCODEC2)


def read_config(file: ConfigFile) -> Xcodec2Config:
    file.choice("model_type", (MODEL_TYPE,))
    semantic = _read_conformer(file.section("semantic_model_config"))
    return Xcodec2Config(
        semantic=semantic,
        channels=file.size("encoder_hidden_size", 48),
        strides=file.sizes("downsampling_ratios") if "downsampling_ratios" in file else STRIDES,
        latent_width=file.size("hidden_size", 1024),
        levels=file.sizes("quantization_levels") if "quantization_levels" in file else LEVELS,
    )


def _read_conformer(file: ConfigFile) -> ConformerConfig:
    file.choice("position_embeddings_type", ("relative_key",), "relative_key")
    file.choice("hidden_act", ("swish", "silu"), "swish")
    return ConformerConfig(
        hidden_size=file.size("hidden_size", 1024),
        num_layers=file.size("num_hidden_layers", 16, high=256),
        heads=file.size("num_attention_heads", 16),
        mlp_width=file.size("intermediate_size", 4096),
        taps=file.size("conv_depthwise_kernel_size", 31),
        reach=(
            file.size("left_max_position_embeddings", 64),
            file.size("right_max_position_embeddings", 8),
        ),
    )


def network(repository: Repository) -> Network:
    config = read_config(repository.config())
    adapter_convs = {f"adapter_{number}": f"conv{number}" for number in range(1, 5)}
    names = {
        **under("semantic", _semantic_names("semantic_encoder.", config.semantic.num_layers)),
        **under("acoustic", _acoustic_names("acoustic_encoder.", len(config.strides))),
        **convolutions("semantic_adapter.", **adapter_convs),
        **linears("", latent="fc_encoder", project="quantizer.project_in"),
    }
    return Network(
        module=Xcodec2Encoder(config),
        inputs=(floats(1, config.hop), floats(1, 1, 2 * MEL_BANDS), ints(1)),
        names=names,
        open_tensors=lambda: SafeTensors(repository),
        unused=UNUSED,
    )


def features_of(samples: Samples) -> Float[np.ndarray, "T 160"]:
    """Two frames of standardised Kaldi filter banks for each hop of `samples`."""
    banks = filter_banks(np.pad(samples, HOP // 2) * 2**15, MEL_BANDS)
    standardised = banks / np.sqrt(banks.var(axis=0, ddof=1) + 1e-7)
    return standardised.reshape(-1, 2 * MEL_BANDS)


def encode(clips: Sequence[Samples], module: Xcodec2Encoder, params: Params) -> list[Frames]:
    """The codes of each clip."""
    inputs = [_encoder_inputs(samples) for samples in clips]
    codes = apply_in_batches(module, params, inputs)
    return [
        clip_codes[:count, None] for clip_codes, (_, _, count) in zip(codes, inputs, strict=True)
    ]


def _encoder_inputs(samples: Samples) -> tuple[Samples, np.ndarray, int]:
    """A clip's padded samples and features, and the number of its frames."""
    count = len(samples) // HOP + 1  # upstream pads even a clip of whole hops
    features = features_of(padded(samples, count * HOP))
    padded_count = min(bucket(count, 64), round_up(count, 256))
    return padded(samples, padded_count * HOP), padded(features, padded_count), count


def _semantic_names(prefix: str, layers: int) -> NameTable:
    table = norms(f"{prefix}feature_projection.", in_norm="layer_norm")
    table |= linears(f"{prefix}feature_projection.", **{"in": "projection"})
    for index in range(layers):
        at = f"{prefix}encoder.layers.{index}."
        attention = f"{at}self_attn."
        conv = f"{at}conv_module."
        layer = {
            **norms(at, first_norm="ffn1_layer_norm", second_norm="ffn2_layer_norm"),
            **norms(at, attention_norm="self_attn_layer_norm", norm="final_layer_norm"),
            **linears(f"{attention}linear_", query="q", key="k", value="v", out="out"),
            "distances": Source(f"{attention}distance_embedding.weight"),
            **norms(conv, conv_norm="layer_norm", depthwise_norm="depthwise_layer_norm"),
            **convolutions(conv, expand="pointwise_conv1", mix="pointwise_conv2"),
            **convolutions(conv, depthwise="depthwise_conv"),
        }
        for name, stored in (("first", "ffn1"), ("second", "ffn2")):
            mlp = linears(f"{at}{stored}.", up="intermediate_dense", down="output_dense")
            layer |= under(name, mlp)
        table |= under(f"layer_{index}", layer)
    return table


def _acoustic_names(prefix: str, blocks: int) -> NameTable:
    convs = {"conv_in": "conv1", "conv_out": "conv2"}
    snakes = {"snake_out": "snake1"}
    for block in range(blocks):
        convs[f"down_{block}"] = f"block.{block}.conv1"
        snakes[f"snake_{block}"] = f"block.{block}.snake1"
        for unit in range(len(DILATIONS)):
            at = f"block.{block}.res_unit{unit + 1}"
            suffix = f"{block}_{unit}"
            convs |= {f"conv_{suffix}": f"{at}.conv1", f"mix_{suffix}": f"{at}.conv2"}
            snakes |= {f"first_{suffix}": f"{at}.snake1", f"second_{suffix}": f"{at}.snake2"}
    table = convolutions(prefix, **convs)
    for module, stored in snakes.items():
        table[f"{module}/alpha"] = Source(f"{prefix}{stored}.act.alpha")
        table[f"{module}/beta"] = Source(f"{prefix}{stored}.act.beta")
    return table
