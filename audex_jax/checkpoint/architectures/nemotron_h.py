"""Nemotron-H: each layer is one of Mamba-2, attention, an MLP or a mixture of experts."""

import math
from collections.abc import Callable
from dataclasses import replace

from audex_jax.checkpoint.architectures import llama
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.names import (
    NameTable,
    Source,
    by_group,
    each_expert,
    linears,
    norms,
    under,
)
from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
)

MAX_CHUNK = 64  # any tiling gives the same result, and a chunk's cost grows with its square
# From a name in `layers_block_type` to its symbol in `hybrid_override_pattern`.
LAYER_SYMBOLS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "moe": "E",
    "mlp": "-",
}


def read_backbone(file: ConfigFile) -> BackboneConfig:
    readers: dict[str, Callable[[], LayerConfig]] = {
        "M": lambda: LayerConfig(mixer=_read_mamba(file)),
        "*": lambda: LayerConfig(mixer=_read_attention(file)),
        "E": lambda: LayerConfig(feed_forward=_read_moe(file)),
        "-": lambda: LayerConfig(feed_forward=_read_mlp(file, "intermediate_size")),
    }
    if "layers_block_type" in file:
        kinds = map(str, file.get("layers_block_type", list))
        pattern = [LAYER_SYMBOLS.get(kind, kind) for kind in kinds]
    else:
        pattern = list(file.get("hybrid_override_pattern", str))
    if unknown := set(pattern) - set(readers):
        file.refuse(f"unknown kind of layer {min(unknown)!r}")
    if not 0 < len(pattern) <= llama.MAX_LAYERS:
        file.refuse(f"{len(pattern)} layers are listed")
    layers = tuple(readers[symbol]() for symbol in pattern)
    return BackboneConfig(
        file.size("hidden_size"), layers, norm_eps=file.positive("layer_norm_epsilon", 1e-5)
    )


def _read_attention(file: ConfigFile) -> AttentionConfig:
    # The file's rotary and bias fields are unused: these layers have no positions and no biases.
    return replace(llama.read_attention(file), biased=())


def _read_mamba(file: ConfigFile) -> MambaConfig:
    file.choice("mamba_hidden_act", ("silu",), "silu")
    limits = file.get("time_step_limit", list, [0.0, math.inf])
    if len(limits) != 2 or not all(isinstance(limit, int | float) for limit in limits):
        file.refuse("time_step_limit should be two numbers")
    config = MambaConfig(
        heads=file.size("mamba_num_heads", high=4096),
        head_dim=file.size("mamba_head_dim", high=1024),
        groups=file.size("n_groups"),
        state_size=file.size("ssm_state_size", high=1024),
        conv_kernel=file.size("conv_kernel", 4, high=64),
        conv_bias=file.flag("use_conv_bias", True),
        bias=file.flag("use_bias"),
        chunk=min(file.size("chunk_size", MAX_CHUNK), MAX_CHUNK),
        step_limits=(float(limits[0]), float(limits[1])),
    )
    file.require_divides(config.groups, config.heads, "mamba_num_heads and n_groups")
    return config


def _read_mlp(file: ConfigFile, size_key: str) -> MLPConfig:
    activation = llama.read_activation(file, "mlp_hidden_act", "relu2")
    return MLPConfig(file.size(size_key), activation, gated=False, bias=file.flag("mlp_bias"))


def _read_moe(file: ConfigFile) -> MoEConfig:
    if "moe_latent_size" in file:
        file.refuse("moe_latent_size is not supported")
    experts = file.size("n_routed_experts", high=4096)
    groups = file.size("n_group", 1)
    file.require_divides(groups, experts, "n_routed_experts and n_group")
    return MoEConfig(
        experts=experts,
        chosen=file.size("num_experts_per_tok", high=experts),
        expert=replace(_read_mlp(file, "moe_intermediate_size"), bias=False),
        shared=_read_mlp(file, "moe_shared_expert_intermediate_size"),
        scale=file.positive("routed_scaling_factor", 1.0),
        normalise=file.flag("norm_topk_prob", True),
        groups=groups,
        chosen_groups=file.size("topk_group", 1, high=groups),
    )


def names(config: BackboneConfig) -> NameTable:
    """The names of a whole language model."""
    table = norms("backbone.", norm="norm_f")
    for index, layer in enumerate(config.layers):
        at = f"backbone.layers.{index}."
        entries = norms(at, mixer_norm="norm", feed_forward_norm="norm")
        match layer.mixer or layer.feed_forward:
            case MambaConfig() as mamba:
                entries |= under("mamba", _mamba_names(mamba, f"{at}mixer."))
            case MoEConfig() as moe:
                entries |= under("moe", _moe_names(moe, f"{at}mixer."))
            case MLPConfig():
                entries |= under("mlp", llama.mlp_names(f"{at}mixer."))
            case AttentionConfig():
                entries |= llama.attention_names(f"{at}mixer.")
        table |= under(f"layer_{index}", entries)
    return under("backbone", table) | {
        "embedding/weight": Source("backbone.embeddings.weight"),
        "head/weight": Source("lm_head.weight"),
    }


def _mamba_names(config: MambaConfig, prefix: str) -> NameTable:
    # The input projection stores z, x, B, C and dt one above the other. x, B and C are convolved.
    convolved = (config.group_width, config.state_size, config.state_size)
    conv_rows = by_group(config.groups, *convolved)
    in_rows = by_group(config.groups, config.group_width, *convolved, config.heads_per_group)
    return linears(prefix, out="out_proj") | {
        "in/weight": Source(f"{prefix}in_proj.weight", rows=in_rows),
        "in/bias": Source(f"{prefix}in_proj.bias", rows=in_rows),
        "conv": Source(
            f"{prefix}conv1d.weight", shape=(len(conv_rows), 1, config.conv_kernel), rows=conv_rows
        ),
        "conv_bias": Source(f"{prefix}conv1d.bias", rows=conv_rows),
        "step_bias": Source(f"{prefix}dt_bias"),
        "log_rate": Source(f"{prefix}A_log"),
        "skip": Source(f"{prefix}D"),
        "gain": Source(f"{prefix}norm.weight"),
    }


def _moe_names(config: MoEConfig, prefix: str) -> NameTable:
    return under("shared", llama.mlp_names(f"{prefix}shared_experts.")) | {
        "router": Source(f"{prefix}gate.weight"),
        "router_bias": Source(f"{prefix}gate.e_score_correction_bias"),
        **each_expert(prefix + "experts.{}.{}_proj.weight", config.experts),
    }
