"""Running each token through the experts that it chose."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.config import MoEConfig
from modeling.ops.dispatch import current_backend, is_on_host, operation
from modeling.ops.linear import activated
from modeling.ops.matmul import ExpertIds, Matrix, matmul
from modeling.quantized import Quantized

MIN_TILE_ROWS, MAX_TILE_ROWS = 8, 128
# Up to so many rows, multiplying takes a GPU no longer than reading the weights does.
ROUND_ROWS = 128
# For one row at a time XLA reads codes where they lie. For more it would expand the whole stack.
MAX_QUANTIZED_TOKENS = 512
SLACK = 1.25


class Experts(NamedTuple):
    """Stacks with one matrix for each expert."""

    inner: Sequence[Matrix]  # `up`, or `gate` and `up`
    down: Matrix

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.down.shape[0]


@operation
def run_experts(
    x: Float[Array, "N D"],
    experts: Experts,
    top_k_ids: Int[Array, "N K"],
    routing_weights: Float[Array, "N K"],
    *,
    config: MoEConfig,
) -> Float[Array, "N D"]:
    """What `experts` add to each token. An id that another device holds adds nothing."""
    ids = jnp.clip(top_k_ids, 0, experts.count - 1)
    run = partial(_run_tiles, experts, config)
    is_on_gpu = current_backend().platform != "cpu" and not is_on_host(experts)
    is_quantized = isinstance(getattr(experts.down, "base", experts.down), Quantized)
    is_few = ids.size <= config.experts  # so hardly any tokens share an expert
    is_by_pair = is_few or (is_on_gpu and is_quantized and len(x) <= MAX_QUANTIZED_TOKENS)
    if is_by_pair or not is_on_gpu:
        serve = (
            partial(_by_pair, run) if is_by_pair else partial(_in_tiles, run, experts=experts.count)
        )
        shards = config.experts // experts.count
        outputs = (
            serve(x, ids) if shards == 1 else _own_pairs(serve, x, ids, ids == top_k_ids, shards)
        )
    elif len(x) <= ROUND_ROWS:
        everyone = run(jnp.broadcast_to(x, (experts.count, *x.shape)), None)
        outputs = everyone[ids, jnp.arange(len(x))[:, None]]
    else:
        outputs = _in_rounds(run, x, top_k_ids, experts.count)
    return weighted_sum(outputs.reshape(*ids.shape, -1), routing_weights, ids == top_k_ids)


def weighted_sum(
    outputs: Float[Array, "N K D"], weights: Float[Array, "N K"], is_held: Bool[Array, "N K"]
) -> Float[Array, "N D"]:
    outputs = jnp.where(is_held[..., None], outputs, 0) * weights[..., None]
    return reduce(jnp.add, jnp.unstack(outputs, axis=1))  # these adds fuse; a reduction does not


def _run_tiles(
    experts: Experts, config: MoEConfig, tiles: Float[Array, "tiles rows D"], ids: ExpertIds
) -> Float[Array, "tiles rows D"]:
    """Each tile through its expert. With no `ids` there is a tile for each expert, in order."""
    inner = [matmul(tiles, stack, ids) for stack in experts.inner]
    return matmul(activated(inner, config.expert.activation), experts.down, ids)


def _arrivals(ids: Int[Array, " pairs"], experts: int) -> tuple[Array, Int[Array, " E"]]:
    """How many earlier pairs chose each pair's expert, and how many chose each expert."""
    so_far = jnp.cumsum(ids[:, None] == jnp.arange(experts), axis=0)
    return so_far[jnp.arange(len(ids)), ids] - 1, so_far[-1]


def _by_pair(
    run: partial[Array], x: Float[Array, "N D"], top_k_ids: Int[Array, "N K"]
) -> Float[Array, "N*K 1 D"]:
    return run(jnp.repeat(x, top_k_ids.shape[1], axis=0)[:, None], top_k_ids.reshape(-1))


def _own_pairs(
    serve: partial[Array],
    x: Float[Array, "N D"],
    top_k_ids: Int[Array, "N K"],
    is_held: Bool[Array, "N K"],
    shards: int,
) -> Float[Array, "N*K D"]:
    """Only the pairs whose expert is on this device, a little over its fair share at a time."""
    ids, pairs = top_k_ids.reshape(-1), top_k_ids.size
    size = min(math.ceil(SLACK * pairs / shards), pairs)
    (places,) = jnp.nonzero(is_held.reshape(-1), size=pairs + size, fill_value=pairs)

    def serve_from(outputs: Array, first: Int[Array, ""]) -> Array:
        own = jax.lax.dynamic_slice_in_dim(places, first, size)
        read = jnp.where(own < pairs, own, own[0])  # padding reads no further expert
        y = serve(x[read // top_k_ids.shape[1]], ids[read, None])
        return outputs.at[own].set(y.reshape(size, -1), mode="drop")

    return _in_turns(serve_from, (pairs, x.shape[1]), range(0, pairs, size), is_held.sum())


def _in_turns(
    serve: Callable[[Array, Array], Array], shape: tuple[int, int], firsts: range, end: Array
) -> Float[Array, "pairs D"]:
    """A loop that stops at `end`, and yet can be differentiated."""

    @jax.checkpoint  # or a gradient would keep every turn's activations
    def advance(outputs: Array, first: Int[Array, ""]) -> tuple[Array, None]:
        return jax.lax.cond(first < end, serve, lambda own, _: own, outputs, first), None

    return jax.lax.scan(advance, jnp.zeros(shape), jnp.array(firsts))[0]


def _in_tiles(
    run: partial[Array], x: Float[Array, "N D"], top_k_ids: Int[Array, "N K"], experts: int
) -> Float[Array, "N*K D"]:
    """Tokens grouped by expert, in short tiles that each fetch their own matrix."""
    ids, pairs = top_k_ids.reshape(-1), top_k_ids.size
    rows = min(max(pairs // (2 * experts), MIN_TILE_ROWS), MAX_TILE_ROWS)
    tile_count = (pairs + experts * (rows - 1)) // rows  # enough for the worst routing
    turn, loads = _arrivals(ids, experts)
    tiles_each = -(-loads // rows)
    ends = jnp.cumsum(tiles_each)
    place = (ends - tiles_each)[ids] * rows + turn
    token = jnp.arange(pairs) // top_k_ids.shape[1]
    tokens = jnp.zeros(tile_count * rows, int).at[place].set(token, unique_indices=True)
    expert_ids = jnp.sum(jnp.arange(tile_count)[:, None] >= ends[:-1], axis=1)
    out = run(x[tokens].reshape(tile_count, rows, -1), expert_ids)
    return out.reshape(tile_count * rows, -1)[place]


def _in_rounds(
    run: partial[Array], x: Float[Array, "N D"], top_k_ids: Int[Array, "N K"], experts: int
) -> Float[Array, "N*K D"]:
    """Every expert takes its next tokens in one batched product, until the busiest has none.

    On a GPU, XLA would copy each tile's matrix. A whole stack it reads where it lies.
    """
    ids = top_k_ids.reshape(-1)
    token = jnp.arange(len(ids)) // top_k_ids.shape[1]
    turn, loads = _arrivals(ids, experts)
    is_held = (ids >= 0) & (ids < experts)

    def serve(outputs: Array, first: Int[Array, ""]) -> Array:
        is_served = is_held & (turn >= first) & (turn < first + ROUND_ROWS)
        place = jnp.where(is_served, ids * ROUND_ROWS + turn - first, experts * ROUND_ROWS)
        tokens = jnp.zeros(experts * ROUND_ROWS, int).at[place].set(token, mode="drop")
        out = run(x[tokens].reshape(experts, ROUND_ROWS, -1), None)
        return outputs + out.reshape(len(tokens), -1).at[place].get(mode="fill", fill_value=0)

    return _in_turns(serve, (len(ids), x.shape[1]), range(0, len(x), ROUND_ROWS), loads.max())
