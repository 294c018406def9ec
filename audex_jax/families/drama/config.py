"""Drama's config, which both of its layouts share."""

from dataclasses import dataclass

from audex_jax.checkpoint.architectures import qwen3_5
from audex_jax.checkpoint.architectures.descript import read_numbered_shapes
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.families.base import ModelConfig
from modeling.codecs.causal_dac import CausalDacConfig
from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    LMConfig,
    MLPConfig,
)
from modeling.models.depth_lm import DepthConfig
from modeling.rotary import interleaved_rotary

# The sizes of the codec that its tensors' shapes do not give.
SAMPLE_RATE = 44_100
ENCODER_STRIDES = (2, 4, 8, 8)
ENCODER_WINDOW = 512
QUANTIZER_WINDOW = 128
CODEC_HEAD_DIM = 64


@dataclass(frozen=True)
class DramaConfig(ModelConfig):
    """The usual config, and that of the depth transformer."""

    codec: CausalDacConfig
    depth: DepthConfig


def read_lm(file: ConfigFile) -> tuple[LMConfig, DepthConfig]:
    """The configs of the backbone and of the depth transformer."""
    file.choice("speech_template_version", ("reference-bracket-v1",))
    text_file = file.section("text_config")
    depth_file = file.section("audio_decoder_config")
    lm = LMConfig(qwen3_5.read_backbone(text_file), text_file.size("vocab_size"))

    layer = _read_depth_layer(depth_file)
    codebooks = depth_file.size("num_codebooks", low=2, high=64)
    norm_eps = depth_file.positive("norm_eps", 1e-6)
    codebook_size = depth_file.size("vocab_size", high=lm.vocab_size)
    depth = DepthConfig(
        layer=BackboneConfig(lm.backbone.hidden_size, (layer,), norm_eps),
        codebooks=codebooks,
        values=codebook_size,
        shared_layers=depth_file.size("shared_enrichment_layers", high=64),
        backbone_codebooks=depth_file.size("vq_backbone_codebooks", low=0, high=codebooks - 1),
        first_audio_token=file.size("semantic_start_token_id", high=lm.vocab_size - codebook_size),
    )
    return lm, depth


def _read_depth_layer(file: ConfigFile) -> LayerConfig:
    head_dim = file.size("head_dim", high=4096)
    heads = file.size("n_head")
    kv_heads = file.size("n_local_heads")
    file.require_divides(kv_heads, heads, "n_head and n_local_heads")
    rotary_width = int(head_dim * min(file.positive("rotary_percent"), 1))
    rotary = interleaved_rotary(file.positive("rope_base"), rotary_width)
    # The file says that there is no q/k norm, but the norms are there and are trained.
    attention = AttentionConfig(heads, kv_heads, head_dim, rotary, qk_norm=True, gated=True)
    return LayerConfig(attention, MLPConfig(file.size("intermediate_size")))


def read_codec_stack(tensors: Tensors, down_pattern: str, window: int) -> BackboneConfig:
    """The config of one of the codec's transformers, from its MLPs' down projections.

    `down_pattern` is the name of those tensors, with `{}` for a layer's index.
    """
    down_shapes = read_numbered_shapes(tensors, down_pattern, rank=2)
    width, mlp_width = down_shapes[0]
    heads = max(width // CODEC_HEAD_DIM, 1)
    attention = AttentionConfig(
        heads=heads,
        kv_heads=heads,
        head_dim=CODEC_HEAD_DIM,
        rotary=interleaved_rotary(10_000.0, CODEC_HEAD_DIM, rounded=True),
        window=window,
    )
    layer = LayerConfig(attention, MLPConfig(mlp_width), scaled=True)
    return BackboneConfig(width, (layer,) * len(down_shapes))
