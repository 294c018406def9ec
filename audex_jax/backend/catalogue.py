"""The GPU kernels by name: which a model can use, and standard cases for each.

The standard cases have the released models' sizes. They check a card when no model is named, and
stand in where tracing a model shows no call of a kernel that it might use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from audex_jax.backend.cases import Case
from audex_jax.backend.trials import CODES, FORMATS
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

ROWS = {"few": (1, 2), "some": (32, 74), "many": (512, 1184)}
NARROW_EXPERTS = MoEConfig(64, 8, MLPConfig(512), scoring="softmax", shared_gate=True)
AUDEX_EXPERTS = MoEConfig(128, 6, MLPConfig(1856, "relu2", gated=False), scale=2.5)
FULL_ROTARY = RotaryConfig(frequency_table(1e6, 128))
PARTIAL_ROTARY = RotaryConfig(frequency_table(1e7, 64))
# Rows, capacity and config.
ATTENTION = {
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
# A kernel that has no weights of its own to read, and a part of the paths that call for it.
CALLED_BY = {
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


def _matrix(form: str, *shape: int) -> Any:
    if form in CODES:
        return quantize.eval_shape(_array(*shape), *CODES[form])
    return _array(*shape, dtype=form)


def _case(
    name: str,
    rows: int,
    operation: Callable[..., Any],
    *operands: Any,
    lanes: int | None = None,
    **static: Any,
) -> Case:
    workload = "1 row" if rows == 1 else f"{rows} rows"
    return Case(KernelCall(operation, name, operands, static), (workload,), lanes)


def _linear(form: str, fewer: int, more: int, name: str) -> list[Case]:
    def layer(outputs: int, width: int, has_bias: bool = False) -> Linear:
        return Linear(_matrix(form, outputs, width), _array(outputs) if has_bias else None)

    # With many rows, larger matrices than OuteTTS 0.6B's are left to cuBLAS.
    width, queries, hidden = (
        (1024, 2048, 3072) if name.endswith("many_rows") else (2560, 4096, 9728)
    )
    qkv = [layer(size, width) for size in (queries, 1024, 1024)]
    x, gated = (
        _array(fewer, width),
        ([layer(hidden, width)] * 2, layer(width, hidden), _norm(width)),
    )
    y, biased = _array(more, 1024), ([layer(4096, 1024, True)], layer(1024, 4096, True))
    block_end = (y, layer(1024, 1024, True), y, *biased, _norm(1024))
    return [
        _case(name, fewer, project, x, qkv, _norm(width)),
        _case(name, fewer, mlp, x, *gated, x, activation="silu"),
        _case(name, more, linear_then_mlp, *block_end, activation="gelu_tanh"),
    ]


def _experts(form: str, name: str) -> list[Case]:
    def case(tokens: int, width: int, config: MoEConfig, held: int) -> Case:
        hidden, routing = config.expert.intermediate_size, (tokens, config.chosen)
        inner = [_matrix(form, held, hidden, width)] * (2 if config.expert.gated else 1)
        stacks = Experts(inner, _matrix(form, held, width, hidden))
        operands = (_array(tokens, width), stacks, _array(*routing, dtype="int32"))
        return _case(name, tokens, run_experts, *operands, _array(*routing), config=config)

    return [
        *(case(tokens, 2048, NARROW_EXPERTS, held=64) for tokens in (1, 128)),
        *(case(tokens, 2688, AUDEX_EXPERTS, held=32) for tokens in (2, 128)),  # one of four shards
    ]


def _router(name: str) -> list[Case]:
    cases = []
    for tokens, width, config in ((2, 2688, AUDEX_EXPERTS), (32, 2048, NARROW_EXPERTS)):
        sizes = (config.experts, 1) if config.shared_gate else (config.experts,)
        operands = (_array(tokens, width), [_array(size, width) for size in sizes], _norm(width))
        logits = _array(tokens, config.experts)
        bias = _array(config.experts) if config.scoring == "sigmoid" else None
        cases.append(_case(name, tokens, router_logits, *operands, dtype="bfloat16"))
        cases.append(_case(name, tokens, choose_experts, logits, bias, config=config))
    return cases


def _attention(dtype: str, name: str) -> list[Case]:
    cases = []
    for rows, capacity, config in ATTENTION[dtype]:
        queries, keys = (
            _array(rows, 1, n, config.head_dim) for n in (config.heads, config.kv_heads)
        )
        x = Projected(queries, keys, keys, queries if config.gated else None)
        cache = jax.eval_shape(partial(KVCache.empty, config, rows, capacity, dtype))
        places = _array(rows, 1, dtype="int32")
        norm = _norm(config.head_dim) if config.qk_norm else None
        operands = (x, cache, places, places, (norm, norm))
        cases.append(_case(name, rows, causal_attention, *operands, config=config))
    return cases


def _bidirectional_attention(name: str) -> list[Case]:
    static: dict[str, Any] = {"rotary": interleaved_rotary(1e4, 64), "dtype": "float32"}
    inputs = {rows: _array(rows, 37, 16, 64) for rows in (2, 32)}
    return [
        _case(name, rows, bidirectional_attention, Projected(x, x, x), **static)
        for rows, x in inputs.items()
    ]


def _recurrent(config: RecurrentConfig, rows: int, has_bias: bool) -> tuple[Any, ...]:
    state = jax.eval_shape(partial(RecurrentState.empty, config, rows))
    channels, by_head = state.conv.shape[-1], _array(config.heads)
    bias = _array(channels) if has_bias else None
    weights = RecurrentWeights(_array(channels, config.conv_kernel), bias, by_head, by_head)
    return state, _array(rows, dtype="int32"), weights


def _mamba(name: str) -> list[Case]:
    cases, whole, shard = [], MambaConfig(64, 64, 8, 128), MambaConfig(16, 64, 2, 128)
    for rows, config in ((2, whole), (32, whole), (16, shard)):
        features = config.group_width + config.group_conv_width + config.heads_per_group
        operands = (
            _array(rows, 1, config.groups, features),
            *_recurrent(config, rows, has_bias=True),
            _array(config.heads),
            _norm(config.groups * config.group_width),
        )
        cases.append(_case(name, rows, mamba, *operands, config=config, dtype="float32"))
    return cases


def _gated_delta(name: str) -> list[Case]:
    cases, config = [], DeltaConfig(32, 128, 16, 128)
    widths = (config.groups * config.group_conv_width, config.groups * config.group_width)
    for rows in (1, 16):
        x = DeltaInputs(*(_array(rows, 1, n) for n in (*widths, config.heads, config.heads)))
        operands = (x, *_recurrent(config, rows, has_bias=False), _norm(config.head_dim))
        cases.append(_case(name, rows, gated_delta, *operands, config=config, dtype="float32"))
    return cases


def _top_k(name: str) -> list[Case]:
    number = _array()
    filters = Filters(number, _array(dtype="int32"), number, number, _array(dtype="bool"))

    def case(size: int, **static: Any) -> Case:
        return _case(name, 16, sample_top_k, _array(size), number, filters, lanes=16, **static)

    return [
        case(1024, count=1024, keeps_crossing=False),
        case(65536, count=128, keeps_crossing=True),
    ]


KERNELS: dict[str, Callable[[str], list[Case]]] = {
    **{
        f"linear/{form}/{name}_rows": partial(_linear, form, *rows)
        for form in FORMATS
        for name, rows in ROWS.items()
    },
    **{f"experts/{form}": partial(_experts, form) for form in FORMATS},
    **{f"attention/{dtype}": partial(_attention, dtype) for dtype in ATTENTION},
    "router": _router,
    "mamba": _mamba,
    "gated_delta": _gated_delta,
    "bidirectional_attention": _bidirectional_attention,
    "top_k": _top_k,
}


def standard_cases(name: str) -> list[Case]:
    return KERNELS[name](name)


def kernels_for(params: Params, kv_dtype: str) -> list[str]:
    """Those that a language model with these weights can call."""
    from modeling.ops.gpu.operands import format_of  # Pallas is slow to import

    wanted = {f"attention/{kv_dtype}"}
    for path, leaf in flatten_dict(params, sep="/").items():
        wanted |= {name for name, part in CALLED_BY.items() if part in path}
        if ROUTED_EXPERTS.fullmatch(path):
            wanted.add(f"experts/{format_of(leaf)}")
        elif path.endswith(MATRIX):
            wanted |= {f"linear/{format_of(leaf)}/{name}_rows" for name in ROWS}
    return [name for name in KERNELS if name in wanted]
