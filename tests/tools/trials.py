"""Calls of each operation on random operands, by which its kernels are checked."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from audex_jax.backend.catalogue import CODES
from audex_jax.backend.checking import EXACT, ROUNDED, relative_error
from modeling.config import (
    Activation,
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
from modeling.ops.experts import Experts, run_experts
from modeling.ops.linear import Linear, Norm, linear_then_mlp, mlp, project
from modeling.ops.mamba import mamba
from modeling.ops.matmul import Stored
from modeling.ops.recurrences import RecurrentState, RecurrentWeights
from modeling.ops.routing import choose_experts, router_logits
from modeling.ops.top_k import Filters, sample_top_k
from modeling.quantized import quantize


class Trial(NamedTuple):
    """An operation, operands for it, and how far its kernel may be from its plain definition."""

    call: Callable[..., Any]
    operands: tuple[Any, ...]
    tolerance: float = EXACT
    has_state: bool = False  # the second result takes the place of the second operand

    def error(self, actual: Any, expected: Any) -> float:
        """The largest error in any output, over that output's largest value."""
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        return max(relative_error(*pair) for pair in pairs)


class Operands:
    """Draws random operands, the same ones at every use. NumPy draws, since it compiles nothing."""

    def __init__(self) -> None:
        self._seeds = itertools.count()

    @property
    def rng(self) -> np.random.Generator:
        """A new generator, with the next seed."""
        return np.random.default_rng(next(self._seeds))

    def normal(self, *shape: int, scale: float = 1.0, dtype: Any = np.float32) -> jax.Array:
        return jnp.asarray((scale * self.rng.standard_normal(shape, np.float32)).astype(dtype))

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.normal(width, scale=0.1), 1e-5)

    def matrix(self, weight_format: str, *shape: int) -> Stored:
        dtype = jnp.float32 if weight_format == "float32" else jnp.bfloat16
        values = self.normal(*shape, scale=shape[-1] ** -0.5, dtype=dtype)
        return quantize(values, *CODES[weight_format]) if weight_format in CODES else values

    def linear(self, weight_format: str, outputs: int, width: int, has_bias: bool) -> Linear:
        weight = self.matrix(weight_format, outputs, width)
        bias = self.normal(outputs) if has_bias else None
        return Linear(weight, bias)

    def recurrent(
        self, config: RecurrentConfig, batch: int, has_bias: bool
    ) -> tuple[RecurrentState, np.ndarray, RecurrentWeights]:
        """A state, each row's count of valid tokens, and weights. The second row is idle."""
        empty = jax.eval_shape(partial(RecurrentState.empty, config, batch))
        channels = empty.conv.shape[-1]
        is_running = np.arange(batch) != 1
        weights = RecurrentWeights(
            self.normal(channels, config.conv_kernel, scale=0.5),
            self.normal(channels) if has_bias else None,
            self.normal(config.heads),
            self.normal(config.heads),
        )
        state = jax.tree.map(lambda leaf: self.normal(*leaf.shape), empty)
        return state, is_running.astype(np.int32), weights


def tolerance_of(weight_format: str) -> float:
    return EXACT if weight_format == "float32" else ROUNDED


def projection(weight_format: str, rows: int, width: int, sizes: tuple[int, ...]) -> Trial:
    """A norm, and a linear layer for each of `sizes`."""
    draw = Operands()
    layers = [draw.linear(weight_format, size, width, has_bias=False) for size in sizes]
    return Trial(
        project, (draw.normal(rows, width), layers, draw.norm(width)), tolerance_of(weight_format)
    )


def feed_forward(weight_format: str, rows: int, width: int, config: MLPConfig) -> Trial:
    """A norm and an MLP, added to their input."""
    draw = Operands()
    x = draw.normal(rows, width)
    inner, down = _mlp_weights(draw, weight_format, width, config)
    operands = (x, inner, down, draw.norm(width), x)
    return Trial(partial(mlp, activation=config.activation), operands, tolerance_of(weight_format))


def block_end(
    weight_format: str, rows: int, width: int, hidden: int, activation: Activation
) -> Trial:
    """Attention's output projection, and the MLP after it."""
    draw = Operands()
    x = draw.normal(rows, width)
    output = draw.linear(weight_format, width, width, has_bias=True)
    residual = draw.normal(rows, width)
    config = MLPConfig(hidden, activation, gated=False, bias=True)
    inner, down = _mlp_weights(draw, weight_format, width, config)
    operands = (x, output, residual, inner, down, draw.norm(width))
    return Trial(
        partial(linear_then_mlp, activation=activation), operands, tolerance_of(weight_format)
    )


def experts(weight_format: str, tokens: int, width: int, config: MoEConfig) -> Trial:
    """Routed experts, which each token chooses at random."""
    draw = Operands()
    hidden = config.expert.intermediate_size
    inner_count = 2 if config.expert.gated else 1
    inner = [draw.matrix(weight_format, config.experts, hidden, width) for _ in range(inner_count)]
    down = draw.matrix(weight_format, config.experts, width, hidden)
    scores = draw.rng.random((tokens, config.experts))
    ids = scores.argsort()[:, : config.chosen].astype(np.int32)
    operands = (draw.normal(tokens, width), Experts(inner, down), ids, draw.normal(*ids.shape))
    return Trial(partial(run_experts, config=config), operands, tolerance_of(weight_format))


def router(tokens: int, width: int, config: MoEConfig) -> Trial:
    """The router's logits, and the choice of experts from them."""

    def route(x: jax.Array, routers: Any, norm: Norm, bias: Any) -> Any:
        x, logits = router_logits(x, routers, norm, dtype="float32")
        return x, logits, choose_experts(logits[0], bias, config=config)

    draw = Operands()
    routers = [draw.matrix("float32", config.experts, width)]
    if config.shared_gate:
        routers.append(draw.matrix("float32", 1, width))
    bias = draw.normal(config.experts, scale=0.1) if config.scoring == "sigmoid" else None
    return Trial(route, (draw.normal(tokens, width), routers, draw.norm(width), bias))


def decode_attention(
    dtype: str, lengths: tuple[int, ...], capacity: int, config: AttentionConfig
) -> Trial:
    """One step of causal attention, before which each row's cache holds `lengths` positions."""
    draw = Operands()
    batch = len(lengths)
    head_counts = [config.heads, config.kv_heads, config.kv_heads]  # queries, keys and values
    if config.gated:
        head_counts.append(config.heads)
    x = Projected(*(draw.normal(batch, 1, heads, config.head_dim) for heads in head_counts))
    cache_shape = (batch, config.kv_heads, capacity, config.head_dim)
    cache = KVCache(*(draw.normal(*cache_shape, dtype=jnp.dtype(dtype)) for _ in range(2)))
    places = np.array(lengths, np.int32)[:, None]
    norms = tuple(draw.norm(config.head_dim) if config.qk_norm else None for _ in range(2))
    call = partial(causal_attention, config=config)
    return Trial(call, (x, cache, places, places, norms), tolerance_of(dtype), has_state=True)


def whole_attention(shape: tuple[int, int, int, int], rotary: RotaryConfig | None) -> Trial:
    """Attention in which every position sees all the others."""
    draw = Operands()
    x = Projected(*(draw.normal(*shape) for _ in range(3)))
    return Trial(partial(bidirectional_attention, rotary=rotary, dtype="float32"), (x,))


def mamba_step(batch: int, config: MambaConfig) -> Trial:
    """One step of Mamba-2."""
    draw = Operands()
    features = config.group_width + config.group_conv_width + config.heads_per_group
    operands = (
        draw.normal(batch, 1, config.groups, features),
        *draw.recurrent(config, batch, config.conv_bias),
        draw.normal(config.heads),
        draw.norm(config.groups * config.group_width),
    )
    return Trial(partial(mamba, config=config, dtype="float32"), operands, has_state=True)


def delta_step(batch: int, config: DeltaConfig) -> Trial:
    """One step of the gated delta rule."""
    draw = Operands()
    heads = config.heads_per_group
    group_widths = (config.group_conv_width, config.group_width, heads, heads)
    x = DeltaInputs(*(draw.normal(batch, 1, config.groups * width) for width in group_widths))
    operands = (x, *draw.recurrent(config, batch, has_bias=False), draw.norm(config.head_dim))
    return Trial(partial(gated_delta, config=config, dtype="float32"), operands, has_state=True)


def top_k(rows: int, size: int, count: int, keeps_crossing: bool) -> Trial:
    """Sampling from the `count` greatest of `size` logits, with other filters in each row."""
    draw = Operands()

    def per_row(*values: Any) -> jax.Array:
        return jnp.asarray(draw.rng.permutation(np.resize(values, rows)))

    filters = Filters(
        temperature=per_row(0.7, 1.0, 0.0, 2.0),
        top_k=per_row(count, 5, 0),
        top_p=per_row(0.8, 1.0, 0.3),
        min_p=per_row(0.0, 0.0, 0.1),
        before_top_k=per_row(True, False),
    )
    logits = draw.normal(rows, size, scale=2, dtype=jnp.bfloat16).astype(jnp.float32)  # with ties
    uniform = draw.rng.random(rows, np.float32)
    sample = jax.vmap(partial(sample_top_k, count=count, keeps_crossing=keeps_crossing))
    return Trial(sample, (logits, uniform, filters))


def _mlp_weights(
    draw: Operands, weight_format: str, width: int, config: MLPConfig
) -> tuple[list[Linear], Linear]:
    """The inner layers, which are `up` or `gate` and `up`, and then `down`."""
    hidden = config.intermediate_size
    inner_count = 2 if config.gated else 1
    inner = [draw.linear(weight_format, hidden, width, config.bias) for _ in range(inner_count)]
    return inner, draw.linear(weight_format, width, hidden, config.bias)
