"""Calls of each operation on random operands, by which its kernels are checked."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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

CODES = {
    "int8": ("int8", (1, 64), "bfloat16", jnp.bfloat16),
    "int4": ("uint8", (1, 32), "bfloat16", jnp.bfloat16),
    "fp8": ("float8_e4m3fn", (128, 128), "bfloat16", jnp.float32),
}
FORMATS = ("bfloat16", "float32", *CODES)
# Of the largest output. A sum in another order can round an operand to the next bfloat16.
EXACT, ROUNDED = 1e-4, 1e-2


class Trial(NamedTuple):
    call: Callable[..., Any]
    operands: tuple[Any, ...]
    tolerance: float = EXACT
    has_state: bool = False  # the second result takes the place of the second operand

    def error(self, got: Any, want: Any) -> float:
        """The largest error in any output, over that output's largest value."""
        pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
        return max(relative_error(*pair) for pair in pairs)


def relative_error(got: Any, want: Any) -> float:
    """The largest error over the largest value. Ids must be equal, and NaN is infinitely wrong."""
    is_whole = jnp.issubdtype(want.dtype, jnp.integer)
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    scale = 1 if is_whole else max(np.abs(want).max(), 1e-30)
    return float(np.nan_to_num(np.abs(got - want).max() / scale, nan=np.inf, posinf=np.inf))


class Operands:
    """The same random arrays at every use. They are drawn by numpy, which compiles nothing."""

    def __init__(self) -> None:
        self._generators: Iterator[np.random.Generator] = map(np.random.default_rng, count())

    @property
    def rng(self) -> np.random.Generator:
        return next(self._generators)

    def normal(self, *shape: int, scale: float = 1.0, dtype: Any = np.float32) -> jax.Array:
        return jnp.asarray((scale * self.rng.standard_normal(shape, np.float32)).astype(dtype))

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.normal(width, scale=0.1), 1e-5)

    def matrix(self, form: str, *shape: int) -> Stored:
        dtype = jnp.float32 if form == "float32" else jnp.bfloat16
        values = self.normal(*shape, scale=shape[-1] ** -0.5, dtype=dtype)
        return quantize(values, *CODES[form]) if form in CODES else values

    def linear(self, form: str, outputs: int, width: int, has_bias: bool) -> Linear:
        return Linear(self.matrix(form, outputs, width), self.normal(outputs) if has_bias else None)

    def recurrent(
        self, config: RecurrentConfig, batch: int, has_bias: bool
    ) -> tuple[RecurrentState, np.ndarray, RecurrentWeights]:
        empty = jax.eval_shape(partial(RecurrentState.empty, config, batch))
        channels, is_running = empty.conv.shape[-1], np.arange(batch) != 1
        weights = RecurrentWeights(
            self.normal(channels, config.conv_kernel, scale=0.5),
            self.normal(channels) if has_bias else None,
            self.normal(config.heads),
            self.normal(config.heads),
        )
        state = jax.tree.map(lambda leaf: self.normal(*leaf.shape), empty)
        return state, is_running.astype(np.int32), weights


def tolerance_of(form: str) -> float:
    return EXACT if form == "float32" else ROUNDED


def projection(form: str, rows: int, width: int, sizes: tuple[int, ...]) -> Trial:
    new = Operands()
    layers = [new.linear(form, size, width, has_bias=False) for size in sizes]
    return Trial(project, (new.normal(rows, width), layers, new.norm(width)), tolerance_of(form))


def feed_forward(form: str, rows: int, width: int, config: MLPConfig) -> Trial:
    new = Operands()
    x = new.normal(rows, width)
    operands = (x, *_mlp_weights(new, form, width, config), new.norm(width), x)
    return Trial(partial(mlp, activation=config.activation), operands, tolerance_of(form))


def block_end(form: str, rows: int, width: int, hidden: int, activation: Activation) -> Trial:
    new, config = Operands(), MLPConfig(hidden, activation, gated=False, bias=True)
    start = (new.normal(rows, width), new.linear(form, width, width, True), new.normal(rows, width))
    operands = (*start, *_mlp_weights(new, form, width, config), new.norm(width))
    return Trial(partial(linear_then_mlp, activation=activation), operands, tolerance_of(form))


def experts(form: str, tokens: int, width: int, config: MoEConfig) -> Trial:
    new, count, hidden = Operands(), config.experts, config.expert.intermediate_size
    inner = [new.matrix(form, count, hidden, width) for _ in range(1 + config.expert.gated)]
    stacks = Experts(inner, new.matrix(form, count, width, hidden))
    ids = new.rng.random((tokens, count)).argsort()[:, : config.chosen].astype(np.int32)
    operands = (new.normal(tokens, width), stacks, ids, new.normal(*ids.shape))
    return Trial(partial(run_experts, config=config), operands, tolerance_of(form))


def router(tokens: int, width: int, config: MoEConfig) -> Trial:
    def route(x: jax.Array, routers: Any, norm: Norm, bias: Any) -> Any:
        x, logits = router_logits(x, routers, norm, dtype="float32")
        return x, logits, choose_experts(logits[0], bias, config=config)

    new, sizes = Operands(), [config.experts, 1][: 1 + config.shared_gate]
    routers = [new.matrix("float32", size, width) for size in sizes]
    bias = new.normal(config.experts, scale=0.1) if config.scoring == "sigmoid" else None
    return Trial(route, (new.normal(tokens, width), routers, new.norm(width), bias))


def decode_attention(
    dtype: str, lengths: tuple[int, ...], capacity: int, config: AttentionConfig
) -> Trial:
    """`lengths` are of what each row's cache holds before the step."""
    new, batch, size = Operands(), len(lengths), config.head_dim
    heads = [config.heads, config.kv_heads, config.kv_heads, config.heads][: 3 + config.gated]
    x = Projected(*(new.normal(batch, 1, count, size) for count in heads))
    shape, places = (batch, config.kv_heads, capacity, size), np.array(lengths, np.int32)[:, None]
    cache = KVCache(*(new.normal(*shape, dtype=jnp.dtype(dtype)) for _ in range(2)))
    norms = tuple(new.norm(size) if config.qk_norm else None for _ in range(2))
    call = partial(causal_attention, config=config)
    return Trial(call, (x, cache, places, places, norms), tolerance_of(dtype), has_state=True)


def whole_attention(shape: tuple[int, int, int, int], rotary: RotaryConfig | None) -> Trial:
    new = Operands()
    x = Projected(*(new.normal(*shape) for _ in range(3)))
    return Trial(partial(bidirectional_attention, rotary=rotary, dtype="float32"), (x,))


def mamba_step(batch: int, config: MambaConfig) -> Trial:
    new = Operands()
    features = config.group_width + config.group_conv_width + config.heads_per_group
    operands = (
        new.normal(batch, 1, config.groups, features),
        *new.recurrent(config, batch, config.conv_bias),
        new.normal(config.heads),
        new.norm(config.groups * config.group_width),
    )
    return Trial(partial(mamba, config=config, dtype="float32"), operands, has_state=True)


def delta_step(batch: int, config: DeltaConfig) -> Trial:
    new = Operands()
    by_group = (config.group_conv_width, config.group_width, *[config.heads_per_group] * 2)
    x = DeltaInputs(*(new.normal(batch, 1, config.groups * size) for size in by_group))
    operands = (x, *new.recurrent(config, batch, has_bias=False), new.norm(config.head_dim))
    return Trial(partial(gated_delta, config=config, dtype="float32"), operands, has_state=True)


def top_k(rows: int, size: int, count: int, keeps_crossing: bool) -> Trial:
    new = Operands()

    def each(*values: Any) -> jax.Array:
        return jnp.asarray(new.rng.permutation(np.resize(values, rows)))

    filters = Filters(
        temperature=each(0.7, 1.0, 0.0, 2.0),
        top_k=each(count, 5, 0),
        top_p=each(0.8, 1.0, 0.3),
        min_p=each(0.0, 0.0, 0.1),
        before_top_k=each(True, False),
    )
    logits = new.normal(rows, size, scale=2, dtype=jnp.bfloat16).astype(jnp.float32)  # with ties
    sample = jax.vmap(partial(sample_top_k, count=count, keeps_crossing=keeps_crossing))
    return Trial(sample, (logits, new.rng.random(rows, np.float32), filters))


def _mlp_weights(
    new: Operands, form: str, width: int, config: MLPConfig
) -> tuple[list[Linear], Linear]:
    inner = [
        new.linear(form, config.intermediate_size, width, config.bias)
        for _ in range(1 + config.gated)
    ]
    return inner, new.linear(form, width, config.intermediate_size, config.bias)
