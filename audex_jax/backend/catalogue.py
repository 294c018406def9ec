"""The GPU kernels by name: which a model can use, and standard cases for each.

The standard cases have the released models' sizes. They check a card when no model is named, and
stand in where tracing a model shows no call of a kernel that it might use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from audex_jax.backend.cases import Case
from modeling.config import (
    AttentionConfig,
    DeltaConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
    RecurrentConfig,
    RotaryConfig,
)
from modeling.ops.attention import KVCache, Projected, bidirectional_attention, causal_attention
from modeling.ops.delta import DeltaInputs, gated_delta
from modeling.ops.dispatch import KernelCall
from modeling.ops.experts import Experts, run_experts
from modeling.ops.linear import Linear, Norm, linear_then_mlp, mlp, project
from modeling.ops.mamba import mamba
from modeling.ops.recurrences import RecurrentState, RecurrentWeights
from modeling.ops.routing import choose_experts, router_logits
from modeling.ops.top_k import Filters, sample_top_k
from modeling.quantized import quantize
from modeling.rotary import frequency_table, interleaved_rotary
from modeling.weights import MATRIX, ROUTED_EXPERTS, Params

# For each quantized format, the arguments of `quantize`.
CODES = {
    "int8": ("int8", (1, 64), "bfloat16", jnp.bfloat16),
    "int4": ("uint8", (1, 32), "bfloat16", jnp.bfloat16),
    "fp8": ("float8_e4m3fn", (128, 128), "bfloat16", jnp.float32),
}
FORMATS = ("bfloat16", "float32", *CODES)

# For each class of the linear kernel, a smaller and a larger count of rows.
ROW_COUNTS = {"few": (1, 2), "some": (32, 74), "many": (512, 1184)}
NARROW_EXPERTS = MoEConfig(64, 8, MLPConfig(512), scoring="softmax", shared_gate=True)
AUDEX_EXPERTS = MoEConfig(128, 6, MLPConfig(1856, "relu2", gated=False), scale=2.5)
FULL_ROTARY = RotaryConfig(frequency_table(1e6, 128))
PARTIAL_ROTARY = RotaryConfig(frequency_table(1e7, 64))
# For each dtype of the KV cache: rows, capacity and config.
ATTENTION_SIZES = {
    "bfloat16": (
        (16, 512, AttentionConfig(32, 8, 128, FULL_ROTARY, qk_norm=True)),
        (1, 4096, AttentionConfig(16, 2, 256, PARTIAL_ROTARY, qk_norm=True, gated=True)),
        (128, 256, AttentionConfig(32, 2, 128)),  # Audex's
        (2, 2048, AttentionConfig(16, 1, 128)),  # a shard of it
    ),
    "float32": (
        (16, 512, AttentionConfig(32, 8, 64, PARTIAL_ROTARY, qk_norm=True)),
        (1, 2048, AttentionConfig(14, 2, 64, interleaved_rotary(1e4, 64), gated=True)),
    ),
}
# Kernels that do not depend on the weights' format. A model can call one if the path of any of
# its parameters has this in it.
PATH_MARKERS = {
    "router": "/moe/",
    "mamba": "/mamba/",
    "gated_delta": "/delta/",
    "bidirectional_attention": "dit/",
    "top_k": "embedding/",
}


def _array(*shape: int, dtype: str = "float32") -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _norm(width: int) -> Norm:
    return Norm(_array(width), 1e-5)


def _matrix(weight_format: str, *shape: int) -> Any:
    if weight_format in CODES:
        return quantize.eval_shape(_array(*shape), *CODES[weight_format])
    return _array(*shape, dtype=weight_format)


def _case(
    kernel: str,
    rows: int,
    operation: Callable[..., Any],
    *operands: Any,
    lanes: int | None = None,
    **static: Any,
) -> Case:
    workload = "1 row" if rows == 1 else f"{rows} rows"
    return Case(KernelCall(operation, kernel, operands, static), (workload,), lanes)


def _linear_cases(weight_format: str, fewer_rows: int, more_rows: int, kernel: str) -> list[Case]:
    """Attention's input projections, a gated MLP, and an output projection with an MLP after it."""

    def layer(outputs: int, inputs: int, has_bias: bool = False) -> Linear:
        bias = _array(outputs) if has_bias else None
        return Linear(_matrix(weight_format, outputs, inputs), bias)

    if kernel.endswith("many_rows"):  # larger matrices than OuteTTS 0.6B's are left to cuBLAS
        width, query_width, hidden = 1024, 2048, 3072
    else:
        width, query_width, hidden = 2560, 4096, 9728

    x = _array(fewer_rows, width)
    qkv = [layer(outputs, width) for outputs in (query_width, 1024, 1024)]
    projections = _case(kernel, fewer_rows, project, x, qkv, _norm(width))

    gate_and_up = [layer(hidden, width)] * 2
    operands: tuple[Any, ...] = (x, gate_and_up, layer(width, hidden), _norm(width), x)
    gated_mlp = _case(kernel, fewer_rows, mlp, *operands, activation="silu")

    x = _array(more_rows, 1024)
    output = layer(1024, 1024, has_bias=True)
    up = layer(4096, 1024, has_bias=True)
    down = layer(1024, 4096, has_bias=True)
    operands = (x, output, x, [up], down, _norm(1024))
    block_end = _case(kernel, more_rows, linear_then_mlp, *operands, activation="gelu_tanh")
    return [projections, gated_mlp, block_end]


def _expert_cases(weight_format: str, kernel: str) -> list[Case]:
    def case(tokens: int, width: int, config: MoEConfig, local_experts: int) -> Case:
        hidden = config.expert.intermediate_size
        up = _matrix(weight_format, local_experts, hidden, width)
        down = _matrix(weight_format, local_experts, width, hidden)
        experts = Experts([up, up] if config.expert.gated else [up], down)
        ids = _array(tokens, config.chosen, dtype="int32")
        routing_weights = _array(tokens, config.chosen)
        operands = (_array(tokens, width), experts, ids, routing_weights)
        return _case(kernel, tokens, run_experts, *operands, config=config)

    narrow = [case(tokens, 2048, NARROW_EXPERTS, local_experts=64) for tokens in (1, 128)]
    # One of four shards.
    audex = [case(tokens, 2688, AUDEX_EXPERTS, local_experts=32) for tokens in (2, 128)]
    return narrow + audex


def _router_cases(kernel: str) -> list[Case]:
    cases = []
    for tokens, width, config in ((2, 2688, AUDEX_EXPERTS), (32, 2048, NARROW_EXPERTS)):
        routers = [_array(config.experts, width)]
        if config.shared_gate:
            routers.append(_array(1, width))
        operands = (_array(tokens, width), routers, _norm(width))
        cases.append(_case(kernel, tokens, router_logits, *operands, dtype="bfloat16"))

        logits = _array(tokens, config.experts)
        bias = _array(config.experts) if config.scoring == "sigmoid" else None
        cases.append(_case(kernel, tokens, choose_experts, logits, bias, config=config))
    return cases


def _attention_cases(dtype: str, kernel: str) -> list[Case]:
    cases = []
    for rows, capacity, config in ATTENTION_SIZES[dtype]:
        queries = _array(rows, 1, config.heads, config.head_dim)
        keys = _array(rows, 1, config.kv_heads, config.head_dim)
        gate = queries if config.gated else None
        x = Projected(queries, keys, keys, gate)
        cache = jax.eval_shape(partial(KVCache.empty, config, rows, capacity, dtype))
        places = _array(rows, 1, dtype="int32")
        norm = _norm(config.head_dim) if config.qk_norm else None
        operands = (x, cache, places, places, (norm, norm))
        cases.append(_case(kernel, rows, causal_attention, *operands, config=config))
    return cases


def _bidirectional_attention_cases(kernel: str) -> list[Case]:
    rotary = interleaved_rotary(1e4, 64)
    cases = []
    for rows in (2, 32):
        heads = _array(rows, 37, 16, 64)
        x = Projected(heads, heads, heads)
        case = _case(kernel, rows, bidirectional_attention, x, rotary=rotary, dtype="float32")
        cases.append(case)
    return cases


def _recurrent_operands(config: RecurrentConfig, rows: int, has_bias: bool) -> tuple[Any, ...]:
    """The state, each row's count of valid tokens, and the weights."""
    state = jax.eval_shape(partial(RecurrentState.empty, config, rows))
    channels = state.conv.shape[-1]
    conv = _array(channels, config.conv_kernel)
    conv_bias = _array(channels) if has_bias else None
    per_head = _array(config.heads)
    return state, _array(rows, dtype="int32"), RecurrentWeights(conv, conv_bias, per_head, per_head)


def _mamba_cases(kernel: str) -> list[Case]:
    whole = MambaConfig(64, 64, 8, 128)
    shard = MambaConfig(16, 64, 2, 128)
    cases = []
    for rows, config in ((2, whole), (32, whole), (16, shard)):
        features = config.group_width + config.group_conv_width + config.heads_per_group
        operands = (
            _array(rows, 1, config.groups, features),
            *_recurrent_operands(config, rows, has_bias=True),
            _array(config.heads),
            _norm(config.groups * config.group_width),
        )
        cases.append(_case(kernel, rows, mamba, *operands, config=config, dtype="float32"))
    return cases


def _gated_delta_cases(kernel: str) -> list[Case]:
    config = DeltaConfig(32, 128, 16, 128)
    cases = []
    for rows in (1, 16):
        conv_inputs = _array(rows, 1, config.groups * config.group_conv_width)
        gate = _array(rows, 1, config.groups * config.group_width)
        per_head = _array(rows, 1, config.heads)
        x = DeltaInputs(conv_inputs, gate, per_head, per_head)
        operands = (x, *_recurrent_operands(config, rows, has_bias=False), _norm(config.head_dim))
        cases.append(_case(kernel, rows, gated_delta, *operands, config=config, dtype="float32"))
    return cases


def _top_k_cases(kernel: str) -> list[Case]:
    scalar = _array()
    filters = Filters(scalar, _array(dtype="int32"), scalar, scalar, _array(dtype="bool"))

    def case(vocab_size: int, **static: Any) -> Case:
        logits = _array(vocab_size)
        return _case(kernel, 16, sample_top_k, logits, scalar, filters, lanes=16, **static)

    return [
        case(1024, count=1024, keeps_crossing=False),
        case(65536, count=128, keeps_crossing=True),
    ]


# Each kernel's name, and the function that builds its standard cases from that name.
KERNELS: dict[str, Callable[[str], list[Case]]] = {
    **{
        f"linear/{weight_format}/{size}_rows": partial(_linear_cases, weight_format, *row_counts)
        for weight_format in FORMATS
        for size, row_counts in ROW_COUNTS.items()
    },
    **{
        f"experts/{weight_format}": partial(_expert_cases, weight_format)
        for weight_format in FORMATS
    },
    **{f"attention/{dtype}": partial(_attention_cases, dtype) for dtype in ATTENTION_SIZES},
    "router": _router_cases,
    "mamba": _mamba_cases,
    "gated_delta": _gated_delta_cases,
    "bidirectional_attention": _bidirectional_attention_cases,
    "top_k": _top_k_cases,
}


def standard_cases(name: str) -> list[Case]:
    """The cases that check the kernel of this name at the released models' sizes."""
    return KERNELS[name](name)


def kernels_for(params: Params, kv_dtype: str) -> list[str]:
    """The names of the kernels that a language model with these weights can call."""
    from modeling.ops.gpu.operands import format_of  # Pallas is slow to import

    usable = {f"attention/{kv_dtype}"}
    for path, leaf in flatten_dict(params, sep="/").items():
        usable |= {name for name, marker in PATH_MARKERS.items() if marker in path}
        if ROUTED_EXPERTS.fullmatch(path):
            usable.add(f"experts/{format_of(leaf)}")
        elif path.endswith(MATRIX):
            usable |= {f"linear/{format_of(leaf)}/{size}_rows" for size in ROW_COUNTS}
    return [name for name in KERNELS if name in usable]
