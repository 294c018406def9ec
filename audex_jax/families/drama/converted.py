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
from audex_jax.checkpoint.tensors import CombinedTensors, SafeTensors, Tensors
from audex_jax.families.drama import converted_codec, release
from audex_jax.families.drama.converted_codec import leaves
from modeling.codecs.causal_dac import CausalDacConfig
from modeling.config import BackboneConfig, DeltaConfig, LMConfig, MLPConfig, MoEConfig
from modeling.models.depth_lm import DepthConfig

MANIFEST = "drama.json"
INT8 = Packing(codes=".q8", scales=".s", kind="I8", block=(1, 128))
INT4 = Packing(codes=".q4", scales=".sm", kind="U8", block=(1, 64))


class Converted:
    """The tensors and names of a conversion.

    With `experts`, the routed experts come from that release instead.
    """

    def __init__(self, repository: Repository, experts: Repository | None) -> None:
        self._repository = repository
        self._experts = experts
        manifest = repository.config(MANIFEST)
        manifest.choice("format", ("drama-rs-v1",))
        for key, packing in (("q4_group", INT4), ("q8_group", INT8)):
            group_size = packing.block[1]
            manifest.size(key, low=group_size, high=group_size)  # refuses any other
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
        return CombinedTensors(self._repository.name, parts)

    def lm_names(self, lm: LMConfig, depth: DepthConfig) -> NameTable:
        table = leaves("globals/", "weight", embedding="embed_tokens", head="lm_head_cand")
        table |= under("backbone", leaves("globals/", "gain", norm="final_norm"))
        for index in range(len(lm.backbone.layers)):
            table |= under(f"backbone/layer_{index}", self._layer_names(lm.backbone, index))

        heads = {f"code_head_{index}": depth.values for index in range(depth.codebooks - 1)}
        table |= fused("tower/heads", lm.backbone.hidden_size, INT8, **heads)
        table |= leaves("tower/", "weight", codes="codebook_emb")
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
        at = f"layer{index:02d}/"
        layer = config.layers[index]
        assert isinstance(layer.feed_forward, MoEConfig)
        table = _norm_names(at)
        table |= under("moe", self._moe_names(layer.feed_forward, config.hidden_size, index))
        if isinstance(layer.mixer, DeltaConfig):
            return table | under("delta", _delta_names(layer.mixer, config.hidden_size, f"{at}la."))
        return table | _attention_names(config, index, f"{at}attn.")

    def _moe_names(self, config: MoEConfig, width: int, index: int) -> NameTable:
        assert config.shared
        at = f"layer{index:02d}/moe."
        if self._experts:
            pattern = f"release/{release.PREFIX}layers.{index}." + "mlp.experts.{}.{}_proj.weight"
            packing = release.read_expert_packing(self._experts.config())
            table = each_expert(pattern, config.experts, packing)
        else:
            table = qwen3_5.stacked_experts(config, width, f"{at}gate_up", f"{at}down", INT4)
        # The shared expert's gate is stored as the router's last row.
        gates = Source(f"{at}router", shape=(config.experts + 1, width))
        table["router"] = replace(gates, rows=slice(-1))
        table["shared_gate"] = replace(gates, rows=slice(-1, None))
        return table | under("shared", _mlp_names(config.shared, width, f"{at}shared_"))


def _depth_names(config: BackboneConfig, prefix: str) -> NameTable:
    mlp = config.layers[0].feed_forward
    assert isinstance(mlp, MLPConfig)
    layer = _norm_names(prefix) | _attention_names(config, 0, prefix)
    layer |= under("mlp", _mlp_names(mlp, config.hidden_size, prefix))
    backbone = under("layer_0", layer) | leaves(prefix, "gain", norm="final_norm")
    return {
        **leaves(prefix, "weight", codes="tok_emb"),
        **leaves(prefix, "gain", code_norm="enorm", below_norm="hnorm"),
        "merge/weight": Source(f"{prefix}eh_proj", packing=INT8),
        **under("backbone", backbone),
    }


def _norm_names(prefix: str) -> NameTable:
    return leaves(prefix, "gain", mixer_norm="input_norm", feed_forward_norm="post_norm")


def _mlp_names(config: MLPConfig, width: int, prefix: str) -> NameTable:
    rows = config.intermediate_size
    table = fused(f"{prefix}gate_up", width, INT8, gate=rows, up=rows)
    return table | {"down/weight": Source(f"{prefix}down", packing=INT8)}


def _attention_names(config: BackboneConfig, index: int, prefix: str) -> NameTable:
    table = fused(f"{prefix}qkv", config.hidden_size, INT8, **attention_rows(config, index))
    table |= leaves(prefix, "gain", query_norm="q_norm", key_norm="k_norm")
    table["out/weight"] = Source(f"{prefix}o", packing=INT8)
    return under("attention", table)


def _delta_names(config: DeltaConfig, width: int, prefix: str) -> NameTable:
    rows = qwen3_5.convolved_rows(config)
    heads = config.heads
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
