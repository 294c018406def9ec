"""Drama's config, which both of its layouts share."""

from dataclasses import dataclass

from audex_jax.checkpoint.architectures import qwen3_5
from audex_jax.checkpoint.formats.config_file import ConfigFile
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

SAMPLE_RATE, ENCODER_STRIDES = 44_100, (2, 4, 8, 8)
ENCODER_WINDOW, QUANTIZER_WINDOW, CODEC_HEAD_DIM = 512, 128, 64


@dataclass(frozen=True)
class DramaConfig(ModelConfig):
    codec: CausalDacConfig
    depth: DepthConfig


def read_lm(file: ConfigFile) -> tuple[LMConfig, DepthConfig]:
    file.choice("speech_template_version", ("reference-bracket-v1",))
    text, depth = file.section("text_config"), file.section("audio_decoder_config")
    lm = LMConfig(qwen3_5.read_backbone(text), text.size("vocab_size"))
    head_dim = depth.size("head_dim", high=4096)
    heads, kv_heads = depth.size("n_head"), depth.size("n_local_heads")
    depth.require_divides(kv_heads, heads, "n_head and n_local_heads")
    turned = int(head_dim * min(depth.positive("rotary_percent"), 1))
    rotary = interleaved_rotary(depth.positive("rope_base"), turned)
    # The file says that there is no q/k norm, but the norms are there and are trained.
    attention = AttentionConfig(heads, kv_heads, head_dim, rotary, qk_norm=True, gated=True)
    layer = LayerConfig(attention, MLPConfig(depth.size("intermediate_size")))
    codebooks = depth.size("num_codebooks", low=2, high=64)
    return lm, DepthConfig(
        layer=BackboneConfig(lm.backbone.hidden_size, (layer,), depth.positive("norm_eps", 1e-6)),
        codebooks=codebooks,
        values=(values := depth.size("vocab_size", high=lm.vocab_size)),
        shared_layers=depth.size("shared_enrichment_layers", high=64),
        backbone_codebooks=depth.size("vq_backbone_codebooks", low=0, high=codebooks - 1),
        first_audio_token=file.size("semantic_start_token_id", high=lm.vocab_size - values),
    )


def codec_stack(num_layers: int, width: int, mlp_width: int, window: int) -> BackboneConfig:
    rotary = interleaved_rotary(10_000.0, CODEC_HEAD_DIM, rounded=True)
    heads = max(width // CODEC_HEAD_DIM, 1)
    attention = AttentionConfig(heads, heads, CODEC_HEAD_DIM, rotary, window=window)
    layer = LayerConfig(attention, MLPConfig(mlp_width), scaled=True)
    return BackboneConfig(width, (layer,) * num_layers)
