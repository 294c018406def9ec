"""The language model in the `drama-rs-v1` layout: a file for each layer, in int8 and int4."""

from dataclasses import replace
from functools import cached_property

from audex_jax.checkpoint.architectures import qwen3_5
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import (
    NameTable,
    Packing,
    Source,
    attention_rows,
    each_expert,
    fused,
    under,
)
from audex_jax.checkpoint.tensors import Combined, SafeTensors, Tensors
from audex_jax.families.drama import converted_codec, release
from audex_jax.families.drama.converted_codec import named
from modeling.codecs.causal_dac import CausalDacConfig
from modeling.config import BackboneConfig, DeltaConfig, LMConfig, MLPConfig, MoEConfig
from modeling.models.depth_lm import DepthConfig

MANIFEST = "drama.json"
INT8 = Packing(".q8", ".s", "I8", (1, 128))
INT4 = Packing(".q4", ".sm", "U8", (1, 64))


class Converted:
    """With `experts`, the routed experts come from that release instead."""

    def __init__(self, repository: Repository, experts: Repository | None) -> None:
        self._repository, self._experts = repository, experts
        manifest = repository.config(MANIFEST)
        manifest.choice("format", ("drama-rs-v1",))
        for key, packing in (("q4_group", INT4), ("q8_group", INT8)):
            manifest.size(key, low=packing.block[1], high=packing.block[1])
        if manifest.flag("dense_only") and experts is None:
            manifest.refuse("this conversion has no experts; give the release as `experts`")
        self.file = manifest.section("config")

    def lm_tensors(self, lm: LMConfig) -> Tensors:
        layers = (f"layer{index:02d}" for index in range(len(lm.backbone.layers)))
        files = {part: f"{part}.safetensors" for part in ("globals", "tower", *layers)}
        self._repository.check_room(files.values())
        parts = {part: SafeTensors(self._repository, file=file) for part, file in files.items()}
        if self._experts:
            parts["release"] = SafeTensors(self._experts)
        return Combined(self._repository.name, parts)

    def lm_names(self, lm: LMConfig, depth: DepthConfig) -> NameTable:
        table = named("globals/", "weight", embedding="embed_tokens", head="lm_head_cand")
        table |= under("backbone", named("globals/", "gain", norm="final_norm"))
        for index in range(len(lm.backbone.layers)):
            table |= under(f"backbone/layer_{index}", self._layer_names(lm.backbone, index))

        heads = {f"code_head_{book}": depth.values for book in range(depth.codebooks - 1)}
        table |= fused("tower/heads", lm.backbone.hidden_size, INT8, **heads)
        table |= named("tower/", "weight", codes="codebook_emb")
        for index in range(depth.layers):
            table |= under(f"floor_{index}", _depth_names(depth.layer, f"tower/t{index}."))
        return table

    @cached_property
    def codec_tensors(self) -> Tensors:
        return SafeTensors(self._repository, file="codec.safetensors")

    def codec_config(self) -> CausalDacConfig:
        return converted_codec.read_config(self.codec_tensors)

    def codec_names(self, config: CausalDacConfig, *, is_decoder: bool) -> NameTable:
        return converted_codec.names(config, is_decoder=is_decoder)

    def _layer_names(self, config: BackboneConfig, index: int) -> NameTable:
        at, width = f"layer{index:02d}/", config.hidden_size
        mixer, moe = config.layers[index].mixer, config.layers[index].feed_forward
        assert isinstance(moe, MoEConfig) and moe.shared
        if self._experts:
            pattern = f"release/{release.PREFIX}layers.{index}." + "mlp.experts.{}.{}_proj.weight"
            packing = release.expert_packing(self._experts.config())
            experts = each_expert(pattern, moe.experts, packing)
        else:
            experts = qwen3_5.stacked_experts(moe, width, f"{at}moe.gate_up", f"{at}moe.down", INT4)
        gates = Source(f"{at}moe.router", (moe.experts + 1, width))
        experts |= {
            "router": replace(gates, rows=slice(-1)),
            "shared_gate": replace(gates, rows=slice(-1, None)),
        }
        experts |= under("shared", _mlp_names(moe.shared, width, f"{at}moe.shared_"))
        table = _norm_names(at) | under("moe", experts)
        if isinstance(mixer, DeltaConfig):
            return table | under("delta", _delta_names(mixer, width, f"{at}la."))
        return table | _attention_names(config, index, f"{at}attn.")


def _depth_names(config: BackboneConfig, prefix: str) -> NameTable:
    mlp = config.layers[0].feed_forward
    assert isinstance(mlp, MLPConfig)
    layer = _norm_names(prefix) | _attention_names(config, 0, prefix)
    layer |= under("mlp", _mlp_names(mlp, config.hidden_size, prefix))
    return {
        **named(prefix, "weight", codes="tok_emb"),
        **named(prefix, "gain", code_norm="enorm", below_norm="hnorm"),
        "merge/weight": Source(f"{prefix}eh_proj", packing=INT8),
        **under("backbone", under("layer_0", layer) | named(prefix, "gain", norm="final_norm")),
    }


def _norm_names(prefix: str) -> NameTable:
    return named(prefix, "gain", mixer_norm="input_norm", feed_forward_norm="post_norm")


def _mlp_names(config: MLPConfig, width: int, prefix: str) -> NameTable:
    table = fused(
        f"{prefix}gate_up", width, INT8, gate=config.intermediate_size, up=config.intermediate_size
    )
    return table | {"down/weight": Source(f"{prefix}down", packing=INT8)}


def _attention_names(config: BackboneConfig, index: int, prefix: str) -> NameTable:
    table = fused(f"{prefix}qkv", config.hidden_size, INT8, **attention_rows(config, index))
    table |= named(prefix, "gain", query_norm="q_norm", key_norm="k_norm")
    return under("attention", table | {"out/weight": Source(f"{prefix}o", packing=INT8)})


def _delta_names(config: DeltaConfig, width: int, prefix: str) -> NameTable:
    rows, heads = qwen3_5.convolved_rows(config), config.heads
    outputs = {"in": len(rows), "gate": heads * config.head_dim, "strength": heads, "step": heads}
    table = fused(f"{prefix}in_proj", width, INT8, **outputs)
    return table | {
        "in/weight": replace(table["in/weight"], rows=rows),
        "out/weight": Source(f"{prefix}out_proj", packing=INT8),
        "conv": Source(f"{prefix}conv_w", rows=rows),
        "step_bias": Source(f"{prefix}dt_bias"),
        "log_rate": Source(f"{prefix}A_log"),
        "norm/gain": Source(f"{prefix}norm"),
    }
