"""Running each token through the experts that it chose.

A pair is a token and one of its experts.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.config import MoEConfig
from modeling.ops.dispatch import current_backend, is_on_host, operation, using
from modeling.ops.linear import activate
from modeling.ops.loops import Turns, sum_over_turns
from modeling.ops.matmul import ExpertIds, Matrix, matmul
from modeling.quantized import Quantized

MIN_TILE_ROWS = 8
MAX_TILE_ROWS = 128
# Up to so many rows, multiplying takes a GPU no longer than reading the weights does.
FREE_ROWS = 128
GPU_ROW_STEP = 64  # the tensor cores multiply so many rows at a time
# For one row at a time XLA reads codes where they lie. For more it would expand the whole stack.
MAX_QUANTIZED_TOKENS = 512
# A device or an expert takes its pairs in batches of so many times its fair share.
CAPACITY_FACTOR = 1.25
# The names of the loops whose turns depend on the routing, by which a profile can find them.
LOCAL_PAIRS_LOOP = "local_pairs"
OVERFLOW_LOOP = "overflow_of_{tiles}_tiles"  # that the device's fair share of the pairs would fill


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
    """The weighted sum of each token's experts. An id that another device holds adds nothing."""
    ids = jnp.clip(top_k_ids, 0, experts.count - 1)
    run = partial(_run_tiles, experts, config)
    is_on_gpu = current_backend().platform != "cpu" and not is_on_host(experts)
    is_quantized = isinstance(getattr(experts.down, "base", experts.down), Quantized)
    is_few = ids.size <= config.experts  # so hardly any tokens share an expert
    is_by_pair = is_few or (is_on_gpu and is_quantized and len(x) <= MAX_QUANTIZED_TOKENS)
    if is_by_pair or not is_on_gpu:
        if is_by_pair:
            run_pairs = partial(_run_by_pair, run)
        else:
            run_pairs = partial(_run_in_tiles, run, experts=experts.count)
        shards = config.experts // experts.count
        if shards == 1:
            outputs = run_pairs(x, ids)
        else:
            outputs = _run_local_pairs(run_pairs, x, ids, ids == top_k_ids, shards)
    elif len(x) <= FREE_ROWS:  # every expert runs every token
        all_outputs = run(jnp.broadcast_to(x, (experts.count, *x.shape)), None)
        outputs = all_outputs[ids, jnp.arange(len(x))[:, None]]
    else:
        return _run_grouped(x, experts, top_k_ids, routing_weights, config)
    return weighted_sum(outputs.reshape(*ids.shape, -1), routing_weights, ids == top_k_ids)


def weighted_sum(
    outputs: Float[Array, "N K D"], weights: Float[Array, "N K"], is_local: Bool[Array, "N K"]
) -> Float[Array, "N D"]:
    """Sum each token's outputs by their routing weights, over the experts on this device."""
    outputs = jnp.where(is_local[..., None], outputs, 0) * weights[..., None]
    return reduce(jnp.add, jnp.unstack(outputs, axis=1))  # these adds fuse; a reduction does not


def _run_tiles(
    experts: Experts, config: MoEConfig, tiles: Float[Array, "tiles rows D"], ids: ExpertIds
) -> Float[Array, "tiles rows D"]:
    """Run each tile through its expert. With no `ids` there is one for each expert, in order."""
    inner = [matmul(tiles, stack, ids) for stack in experts.inner]
    return matmul(activate(inner, config.expert.activation), experts.down, ids)


def _rank_within_experts(ids: Int[Array, " pairs"], experts: int) -> tuple[Array, Int[Array, " E"]]:
    """How many earlier pairs chose each pair's expert, and how many chose each expert."""
    running_counts = jnp.cumsum(ids[:, None] == jnp.arange(experts), axis=0)
    return running_counts[jnp.arange(len(ids)), ids] - 1, running_counts[-1]


def _run_by_pair(
    run: partial[Array], x: Float[Array, "N D"], top_k_ids: Int[Array, "N K"]
) -> Float[Array, "N*K 1 D"]:
    """Run each pair as a tile of one row."""
    return run(jnp.repeat(x, top_k_ids.shape[1], axis=0)[:, None], top_k_ids.reshape(-1))


def _run_local_pairs(
    run_pairs: partial[Array],
    x: Float[Array, "N D"],
    top_k_ids: Int[Array, "N K"],
    is_local: Bool[Array, "N K"],
    shards: int,
) -> Float[Array, "N*K D"]:
    """Run only the pairs whose expert is on this device, a little over its share at a time."""
    ids = top_k_ids.reshape(-1)
    pairs = top_k_ids.size
    size = min(math.ceil(CAPACITY_FACTOR * pairs / shards), pairs)
    (local_pairs,) = jnp.nonzero(is_local.reshape(-1), size=pairs + size, fill_value=pairs)

    def run_batch(outputs: Array, first: Int[Array, ""]) -> Array:
        batch = jax.lax.dynamic_slice_in_dim(local_pairs, first, size)
        sources = jnp.where(batch < pairs, batch, batch[0])  # padding reads no further expert
        y = run_pairs(x[sources // top_k_ids.shape[1]], ids[sources, None])
        return outputs.at[batch].set(y.reshape(size, -1), mode="drop")

    return _loop_until(run_batch, (pairs, x.shape[1]), range(0, pairs, size), is_local.sum())


def _loop_until(
    step: Callable[[Array, Array], Array], shape: tuple[int, int], firsts: range, end: Array
) -> Float[Array, "pairs D"]:
    """Apply `step(outputs, first)` to zeros, for each of `firsts` that is below `end`.

    It is a scan of conditionals, since a `while_loop` could not be differentiated.
    """

    @jax.checkpoint  # or a gradient would keep every step's activations
    def advance(outputs: Array, first: Int[Array, ""]) -> tuple[Array, None]:
        return jax.lax.cond(first < end, step, lambda unchanged, _: unchanged, outputs, first), None

    with jax.named_scope(LOCAL_PAIRS_LOOP):
        outputs, _ = jax.lax.scan(advance, jnp.zeros(shape), jnp.array(firsts))
    return outputs


def _run_in_tiles(
    run: partial[Array], x: Float[Array, "N D"], top_k_ids: Int[Array, "N K"], experts: int
) -> Float[Array, "N*K D"]:
    """Run the pairs grouped by expert, in short tiles that each fetch their expert's matrix."""
    ids = top_k_ids.reshape(-1)
    pairs = top_k_ids.size
    rows = min(max(pairs // (2 * experts), MIN_TILE_ROWS), MAX_TILE_ROWS)
    tile_count = (pairs + experts * (rows - 1)) // rows  # enough for the worst routing
    rank, counts = _rank_within_experts(ids, experts)
    tiles_per_expert = -(-counts // rows)  # rounded up
    tile_ends = jnp.cumsum(tiles_per_expert)
    row_of_pair = (tile_ends - tiles_per_expert)[ids] * rows + rank
    token_of_pair = jnp.arange(pairs) // top_k_ids.shape[1]
    token_of_row = (
        jnp.zeros(tile_count * rows, int).at[row_of_pair].set(token_of_pair, unique_indices=True)
    )
    expert_ids = jnp.sum(jnp.arange(tile_count)[:, None] >= tile_ends[:-1], axis=1)
    out = run(x[token_of_row].reshape(tile_count, rows, -1), expert_ids)
    return out.reshape(tile_count * rows, -1)[row_of_pair]


def _run_grouped(
    x: Float[Array, "N D"],
    experts: Experts,
    top_k_ids: Int[Array, "N K"],
    routing_weights: Float[Array, "N K"],
    config: MoEConfig,
) -> Float[Array, "N D"]:
    """`run_experts` for many tokens on a GPU, where gathering each tile's matrix would copy it.

    Each expert's first tile is part of one batched product, which reads the stacks where they lie.
    The pairs that overflow those tiles then run a tile at a time, so no token is dropped.
    """
    chosen = top_k_ids.shape[1]
    ids = top_k_ids.reshape(-1)
    fair_share = len(ids) / config.experts
    rows = max(GPU_ROW_STEP * math.ceil(CAPACITY_FACTOR * fair_share / GPU_ROW_STEP), FREE_ROWS)
    rank, counts = _rank_within_experts(ids, experts.count)
    is_local = (ids >= 0) & (ids < experts.count)

    is_first = is_local & (rank < rows)
    row_of_pair = jnp.where(is_first, ids * rows + rank, experts.count * rows)
    outputs = _run_first_tiles(x, experts, config, row_of_pair.reshape(top_k_ids.shape), rows)
    first_sum = weighted_sum(outputs, routing_weights, is_first.reshape(top_k_ids.shape))

    backend = current_backend()

    def run_tile(tile: tuple[Array, Array, Experts]) -> Float[Array, "rows D"]:
        tile_rows, weights, expert = tile
        with using(backend):  # a gradient traces this again, after the caller's `using` has ended
            return _run_tiles(expert, config, tile_rows, None) * weights[:, None]

    overflow = _overflow_tiles(ids, rank, counts, is_local & ~is_first, rows)
    token_ids = overflow.pair_ids // chosen
    sources = (token_ids, overflow.pair_ids, jax.tree.map(lambda _: overflow.expert_ids, experts))
    overflow_sum = sum_over_turns(
        run_tile,
        operands=(x, routing_weights.reshape(-1), experts),
        turns=Turns(overflow.filled, sources, targets=token_ids),
        shape=(len(x), x.shape[1]),
        name=OVERFLOW_LOOP.format(tiles=math.ceil(experts.count * fair_share / rows)),
    )
    return first_sum + overflow_sum


def _run_first_tiles(
    x: Float[Array, "N D"],
    experts: Experts,
    config: MoEConfig,
    row_of_pair: Int[Array, "N K"],
    rows: int,
) -> Float[Array, "N K D"]:
    """Run a tile of `rows` for each expert. A pair whose row lies past their end gets zeros."""
    token_of_row = jnp.full(experts.count * rows, len(x))
    token_of_row = token_of_row.at[row_of_pair].set(jnp.arange(len(x))[:, None], mode="drop")
    # From float32, so that a token's gradient is summed over its experts in that.
    tiles = x.astype(jnp.float32).at[token_of_row].get(mode="fill", fill_value=0)
    tiles = tiles.reshape(experts.count, rows, -1)
    out = _run_tiles(experts, config, tiles, None).reshape(experts.count * rows, -1)
    outputs = out.at[row_of_pair.reshape(-1)].get(mode="fill", fill_value=0)
    return outputs.reshape(*row_of_pair.shape, -1)


class _Tiles(NamedTuple):
    """Pairs in tiles, each of which has one expert."""

    filled: Int[Array, ""]  # how many of the tiles have a pair
    expert_ids: Int[Array, " tiles"]
    pair_ids: Int[Array, "tiles rows"]  # an empty row points past the last pair


def _overflow_tiles(
    ids: Int[Array, " pairs"],
    rank: Int[Array, " pairs"],
    counts: Int[Array, " E"],
    overflows: Bool[Array, " pairs"],
    rows: int,
) -> _Tiles:
    """Put the pairs that do not fit their expert's first tile of `rows` into further tiles."""
    pairs = len(ids)
    most_tiles = math.ceil(pairs / rows)  # since each comes after a full tile
    further_tiles = jnp.maximum(counts - 1, 0) // rows
    tile_ends = jnp.cumsum(further_tiles)
    first_rows = (tile_ends - further_tiles) * rows
    row_of_pair = jnp.where(overflows, first_rows[ids] + rank - rows, most_tiles * rows)
    pair_of_row = jnp.full(most_tiles * rows, pairs)
    pair_of_row = pair_of_row.at[row_of_pair].set(jnp.arange(pairs), mode="drop")
    expert_ids = jnp.sum(jnp.arange(most_tiles)[:, None] >= tile_ends[:-1], axis=1)
    return _Tiles(tile_ends[-1], expert_ids, pair_of_row.reshape(most_tiles, rows))
