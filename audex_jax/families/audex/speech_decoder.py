"""The config and tensor names of Audex's causal speech decoder."""

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import (
    NameTable,
    Source,
    attention_rows,
    fused,
    linears,
    norms,
    under,
)
from audex_jax.checkpoint.network import Network, ints
from audex_jax.checkpoint.tensors import SafeTensors
from modeling.codecs import CodecConfig
from modeling.codecs.causal_decoder import CausalDecoder, CausalDecoderConfig
from modeling.config import AttentionConfig, BackboneConfig, LayerConfig, MLPConfig
from modeling.rotary import interleaved_rotary

FOLDER = "audex_causal_speech_decoder"


def read_config(file: ConfigFile) -> CausalDecoderConfig:
    width = file.size("hidden_dim", 2048)
    heads = file.size("heads", 32)
    file.require_divides(heads, width, "hidden_dim and heads")
    head_dim = width // heads
    rotary_width = file.size("pos_meb_dim", 64, high=head_dim)  # so the file spells it
    rotary = interleaved_rotary(10_000.0, rotary_width)
    attention = AttentionConfig(heads=heads, kv_heads=heads, head_dim=head_dim, rotary=rotary)
    layer = LayerConfig(attention, MLPConfig(4 * width, gated=False))
    num_layers = file.size("depth", 12, high=256)
    return CausalDecoderConfig(
        BackboneConfig(width, (layer,) * num_layers, norm_eps=1e-6),
        levels=file.sizes("codebook_levels", low=2) if "codebook_levels" in file else (4,) * 8,
        code_width=file.size("vq_dim", 2048),
        lookahead=file.size("lookahead_steps", 4, low=0, high=64),
        hop=file.size("hop_length", 320),
        sample_rate=file.size("sample_rate", 16_000),
    )


def _names(config: CausalDecoderConfig) -> NameTable:
    width = config.backbone.hidden_size
    stack = norms("module.backbone.", norm="final_layer_norm")
    for index in range(len(config.backbone.layers)):
        at = f"module.backbone.transformers.{index}."
        layer = norms(at, mixer_norm="att_norm", feed_forward_norm="ffn_norm")
        layer |= under("attention", linears(at, out="att.c_proj"))
        layer |= under("mlp", linears(at, up="mlp.fc1", down="mlp.fc2"))
        qkv = fused(
            f"{at}att.c_attn.weight", width, packing=None, **attention_rows(config.backbone)
        )
        layer |= under("attention", qkv)
        stack |= under(f"layer_{index}", layer)
    return {
        **under("backbone", stack),
        **linears("audex_speech_token_embedder.", code_in="project_out"),
        **linears("module.", code_out="fc_post_a", head="head.proj"),
        "lookahead_conv": Source(
            "module.lookahead_conv.weight", shape=(width, 1, config.lookahead + 1)
        ),
        "lookahead_out/weight": Source("module.lookahead_proj.weight", shape=(width, width, 1)),
    }


def network(repository: Repository, config: CodecConfig) -> Network:
    assert isinstance(config, CausalDecoderConfig)
    return Network(
        module=CausalDecoder(config),
        inputs=(ints(1, 1, 1),),
        names=_names(config),
        open_tensors=lambda: SafeTensors(repository, FOLDER),
        unused=("module.wav_proj.*",),  # used only in training the decoder
    )
