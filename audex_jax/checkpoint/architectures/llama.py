"""Llama and its near relatives: Qwen2, Qwen3 and the dense Nemotron."""

import math
from dataclasses import replace
from typing import cast, get_args

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.names import NameTable, Source, linears, norms, under
from modeling import rotary
from modeling.config import (
    Activation,
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    MLPConfig,
    Projection,
    RotaryConfig,
)
from modeling.ops.linear import ACTIVATIONS

MAX_LAYERS = 1024


def read_backbone(file: ConfigFile) -> BackboneConfig:
    model_type = file.get("model_type", str)
    is_nemotron = model_type.startswith("nemotron")
    attention = read_attention(file, default_head_dim=128 if model_type == "qwen3" else None)
    attention = replace(
        attention,
        rotary=read_rotary(file, attention.head_dim),
        qk_norm=model_type == "qwen3",
        biased=("query", "key", "value") if model_type == "qwen2" else attention.biased,
    )
    mlp = MLPConfig(
        file.size("intermediate_size"),
        read_activation(file, "hidden_act", "relu2" if is_nemotron else "silu"),
        gated=not is_nemotron,
        bias=file.flag("mlp_bias"),
    )
    hidden_size = file.size("hidden_size")
    layers = [LayerConfig(replace(attention, window=window), mlp) for window in _read_windows(file)]
    if is_nemotron:
        norm_eps = file.positive("norm_eps", 1e-5)
    else:
        norm_eps = file.positive("rms_norm_eps", 1e-6)
    return BackboneConfig(hidden_size, tuple(layers), norm_eps)


def read_attention(file: ConfigFile, default_head_dim: int | None = None) -> AttentionConfig:
    """The sizes and biases of attention, without its rotary embedding."""
    heads = file.size("num_attention_heads")
    kv_heads = file.size("num_key_value_heads", heads)
    file.require_divides(kv_heads, heads, "num_attention_heads and num_key_value_heads")
    default_head_dim = default_head_dim or file.size("hidden_size") // heads
    head_dim = file.size("head_dim", default_head_dim, high=4096)
    biased = get_args(Projection) if file.flag("attention_bias") else ()
    return AttentionConfig(heads, kv_heads, head_dim, biased=biased)


def read_activation(file: ConfigFile, key: str, default: Activation) -> Activation:
    return cast(Activation, file.choice(key, ACTIVATIONS, default))


def read_rotary(file: ConfigFile, head_dim: int) -> RotaryConfig:
    """The rotary embedding, with any scaling for long contexts."""
    # transformers 5 gathers in `rope_parameters` what older files spread over three places.
    fields = file.fields | file.section("rope_parameters").fields
    fields |= file.section("rope_scaling").fields
    rope = ConfigFile(fields, file.origin)
    theta = rope.positive("rope_theta", 10_000.0)
    width = int(head_dim * min(rope.positive("partial_rotary_factor", 1.0), 1))
    rope.require_divides(2, width, "the rotary width")
    kinds = ("default", "linear", "llama3", "yarn")
    kind = rope.choice("rope_type", kinds, rope.get("type", str, "default"))
    if kind == "default":
        return RotaryConfig(rotary.frequency_table(theta, width))

    factor = rope.positive("factor")
    if kind == "linear":
        return RotaryConfig(rotary.frequency_table(theta, width, lambda base: base / factor))

    context = rope.size("original_max_position_embeddings", file.size("max_position_embeddings"))
    if kind == "llama3":
        return _read_llama3_rotary(rope, theta, width, factor, context)
    return _read_yarn_rotary(rope, theta, width, factor, context)


def _read_llama3_rotary(
    rope: ConfigFile, theta: float, width: int, factor: float, context: int
) -> RotaryConfig:
    low = rope.positive("low_freq_factor")
    high = rope.positive("high_freq_factor")
    frequencies = rotary.frequency_table(
        theta, width, lambda base: rotary.llama3_frequencies(base, factor, low, high, context)
    )
    return RotaryConfig(frequencies)


def _read_yarn_rotary(
    rope: ConfigFile, theta: float, width: int, factor: float, context: int
) -> RotaryConfig:
    if "mscale" in rope or not rope.flag("truncate", True):
        rope.refuse("yarn with mscale or without truncate is not supported")
    slow = rope.positive("beta_slow", 1.0)
    fast = rope.positive("beta_fast", 32.0)
    frequencies = rotary.frequency_table(
        theta, width, lambda base: rotary.yarn_frequencies(base, theta, factor, slow, fast, context)
    )
    amplitude = rope.positive("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return RotaryConfig(frequencies, amplitude=amplitude)


def _read_windows(file: ConfigFile) -> list[int | None]:
    """Each layer's sliding window, or None where it attends to everything."""
    count = file.size("num_hidden_layers", high=MAX_LAYERS)
    if not file.flag("use_sliding_window") or "sliding_window" not in file:
        return [None] * count
    if "layer_types" in file:
        sliding = [kind == "sliding_attention" for kind in file.get("layer_types", list)]
    else:
        first_sliding = file.size("max_window_layers", 28, low=0)
        sliding = [index >= first_sliding for index in range(count)]
    return [file.size("sliding_window") if is_sliding else None for is_sliding in sliding]


def attention_names(prefix: str) -> NameTable:
    table = linears(prefix, query="q_proj", key="k_proj", value="v_proj", out="o_proj")
    table |= norms(prefix, query_norm="q_norm", key_norm="k_norm")
    return under("attention", table)


def mlp_names(prefix: str) -> NameTable:
    return linears(prefix, gate="gate_proj", up="up_proj", down="down_proj")


def backbone_names(config: BackboneConfig, prefix: str, path: str = "backbone") -> NameTable:
    """The names of a stack of layers, whose parameters lie under `path`."""
    table = norms(prefix, norm="norm")
    for index in range(len(config.layers)):
        at = f"{prefix}layers.{index}."
        layer = norms(
            at, mixer_norm="input_layernorm", feed_forward_norm="post_attention_layernorm"
        )
        layer |= attention_names(f"{at}self_attn.")
        layer |= under("mlp", mlp_names(f"{at}mlp."))
        table |= under(f"layer_{index}", layer)
    return under(path, table)


def names(config: BackboneConfig) -> NameTable:
    """The names of a whole language model."""
    return backbone_names(config, "model.") | {
        "embedding/weight": Source("model.embed_tokens.weight"),
        "head/weight": Source("lm_head.weight"),
    }
