"""The router in two launches: its logits across the card, then the choice in a warp."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from modeling.config import MoEConfig
from modeling.ops.dispatch import Kernel
from modeling.ops.gpu.launching import Ref, array_of, launch
from modeling.ops.gpu.registers import (
    LANES,
    THREADS,
    each_column,
    filled,
    indices,
    layout_of,
    load,
    store,
    warp_layout,
)
from modeling.ops.linear import Norm

MAX_TOKENS = 32  # each reads the whole router from the L2 cache, so for more XLA is faster
MAX_BLOCK_EXPERTS = 4
MAX_EXPERTS = 512
MAX_WIDTH = 4096


def _router_logits(
    x: Float[Array, "N D"], routers: Sequence[Float[Array, "_ D"]], norm: Norm | None, *, dtype: str
) -> tuple[Float[Array, "N D"], list[Float[Array, "N _"]]]:
    """The kernel of `router_logits`. A block takes one token and a few experts."""
    tokens, width = x.shape
    experts = len(routers[0])
    size = math.gcd(experts, MAX_BLOCK_EXPERTS) if tokens >= MAX_BLOCK_EXPERTS else 1
    layout = layout_of(1, width)

    def body(x: Ref, routers: Any, norm: Any, normed: Ref, *logits: Ref) -> None:
        token, block = jax.lax.axis_index("token"), jax.lax.axis_index("experts")
        block_experts = pl.ds(block * size, size)
        router_rows = load(routers[0].at[block_experts], layout)
        row = load(x.at[token])
        if norm:
            row = row * jax.lax.rsqrt(jnp.sum(row * row) / width + norm.eps) * load(norm.gain)
        out = logits[0].at[token, block_experts]
        store(out, jnp.sum(router_rows * each_column(row, size, layout), axis=1))

        @pl.when(block == 0)
        def _() -> None:
            store(normed.at[token], row.astype(dtype))
            for gate, gate_logits in zip(routers[1:], logits[1:], strict=True):
                gate_logits[token, 0] = jnp.sum(load(gate.at[0]) * row)

    outputs = [array_of(*x.shape, dtype=dtype)]
    outputs += [array_of(tokens, len(router)) for router in routers]
    grid = {"token": tokens, "experts": experts // size}
    normed, *logits = launch(body, "router_logits", grid, outputs)(x, routers, norm)
    return normed, logits


def _choose_experts(
    logits: Float[Array, "N E"], bias: Float[Array, " E"] | None, *, config: MoEConfig
) -> tuple[Int[Array, "N K"], Float[Array, "N K"]]:
    """The kernel of `choose_experts`. A block takes one token, and finds its best k in turn."""
    tokens, experts = logits.shape
    k = config.chosen
    by_expert, by_rank = warp_layout(experts), warp_layout(k)

    def body(logits: Ref, bias: Ref, top_k_ids: Ref, routing_weights: Ref) -> None:
        token = jax.lax.axis_index("token")
        scores = load(logits.at[token], by_expert)
        if config.scoring == "sigmoid":
            scores = jax.nn.sigmoid(scores)
        else:
            scores = jnp.exp(scores - scores.max())
            scores /= scores.sum()
        choice_scores = scores if bias is None else scores + load(bias, by_expert)
        expert = indices((experts,), 0, by_expert)
        ranks = indices((k,), 0, by_rank)
        ids = filled((k,), 0, by_rank)
        weights = filled((k,), 0.0, by_rank)
        for rank in range(k):
            best = jnp.where(choice_scores == choice_scores.max(), expert, experts - 1).min()
            ids = jnp.where(ranks == rank, best, ids)
            weights = jnp.where(ranks == rank, jnp.where(expert == best, scores, 0).sum(), weights)
            choice_scores = jnp.where(expert == best, -jnp.inf, choice_scores)
        if config.normalise:
            weights /= weights.sum() + 1e-20
        store(top_k_ids.at[token], ids)
        store(routing_weights.at[token], weights * config.scale)

    outputs = array_of(tokens, k, dtype=jnp.int32), array_of(tokens, k)
    return launch(body, "choose_experts", {"token": tokens}, outputs)(logits, bias)


def _fits_registers(size: int, max_size: int, threads: int) -> bool:
    """Whether a thread holds no more of a vector than it would of one of `max_size`."""
    return size // math.gcd(size, threads) <= max_size // threads


def _logits_variant(x: Array, routers: Sequence[Array], *_: Any, **__: Any) -> str | None:
    has_scalar_gates = all(len(gate) == 1 for gate in routers[1:])
    fits = 0 < len(x) <= MAX_TOKENS and _fits_registers(x.shape[1], MAX_WIDTH, THREADS)
    return "router" if has_scalar_gates and fits else None


def _choice_variant(logits: Array, bias: Any, *, config: MoEConfig) -> str | None:
    fits = _fits_registers(config.experts, MAX_EXPERTS, LANES)
    return "router" if fits and config.chosen_groups == config.groups else None


router_logits = Kernel(_router_logits, _logits_variant)
choose_experts = Kernel(_choose_experts, _choice_variant)
