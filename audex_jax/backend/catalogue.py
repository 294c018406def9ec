"""The GPU kernels by name: which a model can use, and the calls that check each on a card.

The calls have the released models' sizes, but few experts: the process that waits for the check
holds most of the card's memory.
"""

from collections.abc import Callable
from functools import partial

from flax.traverse_util import flatten_dict

from audex_jax.backend import trials
from modeling.config import (
    AttentionConfig,
    DeltaConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
    RotaryConfig,
)
from modeling.rotary import frequency_table, interleaved_rotary
from modeling.weights import MATRIX, ROUTED_EXPERTS, Params

Checks = list[Callable[[], trials.Trial]]

ROWS = {"few": (1, 2), "some": (32, 74), "many": (512, 1184)}
NARROW_EXPERTS = MoEConfig(64, 8, MLPConfig(512), scoring="softmax", shared_gate=True)
WIDE_EXPERTS = MoEConfig(16, 2, MLPConfig(1856, "relu2", gated=False))
ROUTER = MoEConfig(128, 6, WIDE_EXPERTS.expert, scale=2.5)
PARTIAL_ROTARY = RotaryConfig(frequency_table(1e7, 64))
ATTENTION = {
    "bfloat16": (
        AttentionConfig(32, 8, 128, RotaryConfig(frequency_table(1e6, 128)), qk_norm=True),
        AttentionConfig(16, 2, 256, PARTIAL_ROTARY, qk_norm=True, gated=True),
    ),
    "float32": (
        AttentionConfig(32, 8, 64, PARTIAL_ROTARY, qk_norm=True),
        AttentionConfig(14, 2, 64, interleaved_rotary(1e4, 64), gated=True),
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


def _linear(form: str, fewer: int, more: int) -> Checks:
    return [
        partial(trials.projection, form, fewer, 2560, (4096, 1024, 1024)),
        partial(trials.feed_forward, form, fewer, 2048, MLPConfig(8192)),
        partial(trials.block_end, form, more, 1024, 4096, "gelu_tanh"),
    ]


def _experts(form: str) -> Checks:
    return [
        partial(trials.experts, form, 1, 2048, NARROW_EXPERTS),
        partial(trials.experts, form, 2, 2688, WIDE_EXPERTS),
        partial(trials.experts, form, 128, 2048, NARROW_EXPERTS),
    ]


def _attention(dtype: str) -> Checks:
    batch, lone = ATTENTION[dtype]
    return [
        partial(trials.decode_attention, dtype, (0, 511, *range(63, 483, 30)), 512, batch),
        partial(trials.decode_attention, dtype, (300,), 512, lone),
    ]


KERNELS: dict[str, Checks] = {
    **{
        f"linear/{form}/{name}_rows": _linear(form, *rows)
        for form in trials.FORMATS
        for name, rows in ROWS.items()
    },
    **{f"experts/{form}": _experts(form) for form in trials.FORMATS},
    **{f"attention/{dtype}": _attention(dtype) for dtype in ATTENTION},
    "router": [
        partial(trials.router, 2, 2688, ROUTER),
        partial(trials.router, 32, 2048, NARROW_EXPERTS),
    ],
    "mamba": [partial(trials.mamba_step, n, MambaConfig(64, 64, 8, 128)) for n in (2, 16)],
    "gated_delta": [partial(trials.delta_step, n, DeltaConfig(32, 128, 16, 128)) for n in (1, 16)],
    "bidirectional_attention": [
        partial(trials.whole_attention, (n, 37, 16, 64), interleaved_rotary(1e4, 64))
        for n in (2, 32)
    ],
    "top_k": [
        partial(trials.top_k, 16, 1024, 1024, keeps_crossing=False),
        partial(trials.top_k, 16, 65536, 128, keeps_crossing=True),
    ],
}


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
