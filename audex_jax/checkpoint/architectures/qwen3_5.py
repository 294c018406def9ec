"""Qwen3.5-MoE: gated DeltaNet and gated attention, each followed by a mixture of experts."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from audex_jax.checkpoint.architectures import llama
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.names import (
    NameTable,
    Packing,
    Source,
    by_group,
    centred_norms,
    each_expert,
    linears,
    norms,
    under,
)
from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    DeltaConfig,
    LayerConfig,
    MLPConfig,
    MoEConfig,
)


def read_backbone(file: ConfigFile) -> BackboneConfig:
    mixers: dict[str, AttentionConfig | DeltaConfig] = {
        "full_attention": _read_attention(file),
        "linear_attention": _read_delta(file),
    }
    moe = _read_moe(file)
    kinds = [str(kind) for kind in file.get("layer_types", list)]
    if not 0 < len(kinds) <= llama.MAX_LAYERS or set(kinds) - set(mixers):
        file.refuse(f"layer_types should list {' or '.join(mixers)} for each layer")
    layers = tuple(LayerConfig(mixers[kind], moe) for kind in kinds)
    return BackboneConfig(
        file.size("hidden_size"), layers, norm_eps=file.positive("rms_norm_eps", 1e-6)
    )


def _read_attention(file: ConfigFile) -> AttentionConfig:
    if file.flag("attention_bias"):
        file.refuse("attention_bias is not supported in this type of model")
    attention = llama.read_attention(file)
    with_default = ConfigFile({"partial_rotary_factor": 0.25} | file.fields, file.origin)
    rotary = llama.read_rotary(with_default, attention.head_dim)
    return replace(attention, rotary=rotary, qk_norm=True, gated=True)


def _read_delta(file: ConfigFile) -> DeltaConfig:
    delta = DeltaConfig(
        heads=file.size("linear_num_value_heads", high=4096),
        head_dim=file.size("linear_value_head_dim", high=1024),
        groups=file.size("linear_num_key_heads"),
        state_size=file.size("linear_key_head_dim", high=1024),
        conv_kernel=file.size("linear_conv_kernel_dim", 4, high=64),
    )
    file.require_divides(
        delta.groups, delta.heads, "linear_num_value_heads and linear_num_key_heads"
    )
    return delta


def _read_moe(file: ConfigFile) -> MoEConfig:
    experts = file.size("num_experts", high=4096)
    activation = llama.read_activation(file, "hidden_act", "silu")
    return MoEConfig(
        experts=experts,
        chosen=file.size("num_experts_per_tok", high=experts),
        expert=MLPConfig(file.size("moe_intermediate_size"), activation),
        shared=MLPConfig(file.size("shared_expert_intermediate_size"), activation),
        scoring="softmax",
        shared_gate=True,
    )


def names(config: BackboneConfig, stored: Collection[str]) -> NameTable:
    """The names of a whole language model, in the layout that the `stored` names show."""
    # transformers saves whichever prefix and layout of experts the model was loaded from.
    is_nested = any(name.startswith("model.language_model.") for name in stored)
    prefix = "model.language_model." if is_nested else "model."
    is_stacked = any(name.endswith("experts.gate_up_proj") for name in stored)
    return backbone_names(config, prefix, is_stacked=is_stacked) | {
        "embedding/weight": Source(f"{prefix}embed_tokens.weight"),
        "head/weight": Source("lm_head.weight"),
    }


def backbone_names(
    config: BackboneConfig, prefix: str, *, is_stacked: bool = False, packing: Packing | None = None
) -> NameTable:
    """The names of the layers. Experts are one tensor if `is_stacked`, or else may be packed."""
    width = config.hidden_size
    table = centred_norms(prefix, norm="norm")
    for index, layer in enumerate(config.layers):
        at = f"{prefix}layers.{index}."
        entries = centred_norms(
            at, mixer_norm="input_layernorm", feed_forward_norm="post_attention_layernorm"
        )
        if isinstance(layer.mixer, DeltaConfig):
            entries |= under("delta", _delta_names(layer.mixer, f"{at}linear_attn."))
        elif isinstance(layer.mixer, AttentionConfig):
            entries |= under("attention", _attention_names(layer.mixer, width, f"{at}self_attn."))
        assert isinstance(layer.feed_forward, MoEConfig)
        moe = _moe_names(layer.feed_forward, width, f"{at}mlp.", is_stacked, packing)
        entries |= under("moe", moe)
        table |= under(f"layer_{index}", entries)
    return under("backbone", table)


def _moe_names(
    config: MoEConfig, width: int, prefix: str, is_stacked: bool, packing: Packing | None
) -> NameTable:
    at = f"{prefix}experts."
    if is_stacked:
        table = stacked_experts(config, width, f"{at}gate_up_proj", f"{at}down_proj")
    else:
        table = each_expert(at + "{}.{}_proj.weight", config.experts, packing)
    table |= under("shared", llama.mlp_names(f"{prefix}shared_expert."))
    table["router"] = Source(f"{prefix}gate.weight")
    table["shared_gate"] = Source(f"{prefix}shared_expert_gate.weight")
    return table


def stacked_experts(
    config: MoEConfig, width: int, gate_and_up: str, down: str, packing: Packing | None = None
) -> NameTable:
    """The names of experts that are stored in two tensors, with `gate` above `up` in the first."""
    hidden = config.expert.intermediate_size
    both = Source(gate_and_up, shape=(config.experts, 2 * hidden, width), axis=1, packing=packing)
    return {
        "gate/weight": replace(both, rows=slice(hidden)),
        "up/weight": replace(both, rows=slice(hidden, None)),
        "down/weight": Source(down, packing=packing),
    }


def convolved_rows(config: DeltaConfig) -> np.ndarray:
    """The row order that groups all queries, all keys and all values by key head."""
    return by_group(config.groups, config.state_size, config.state_size, config.group_width)


def _delta_names(config: DeltaConfig, prefix: str) -> NameTable:
    rows = convolved_rows(config)
    return {
        **linears(prefix, gate="in_proj_z", strength="in_proj_b", step="in_proj_a", out="out_proj"),
        **norms(prefix, norm="norm"),  # the one gain that is stored as it is
        "in/weight": Source(f"{prefix}in_proj_qkv.weight", rows=rows),
        "conv": Source(
            f"{prefix}conv1d.weight", shape=(len(rows), 1, config.conv_kernel), rows=rows
        ),
        "step_bias": Source(f"{prefix}dt_bias"),
        "log_rate": Source(f"{prefix}A_log"),
    }


def _attention_names(config: AttentionConfig, width: int, prefix: str) -> NameTable:
    # One tensor holds each head's query, and then its gate.
    rows = np.arange(2 * config.heads * config.head_dim).reshape(config.heads, 2, -1)
    both = Source(f"{prefix}q_proj.weight", shape=(rows.size, width))
    return {
        **linears(prefix, key="k_proj", value="v_proj", out="o_proj"),
        **centred_norms(prefix, query_norm="q_norm", key_norm="k_norm"),
        "query/weight": replace(both, rows=rows[:, 0].ravel()),
        "gate/weight": replace(both, rows=rows[:, 1].ravel()),
    }
