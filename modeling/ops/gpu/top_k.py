"""Top-k, top-p and the draw, with no sort.

Each is a search for the token at which a sum in rank order passes a threshold, while the row stays
in registers. A round of it tries several logits in one reduction, and then draws its bounds in to
the nearest logits that the row holds. So it ends as soon as one logit is left between them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from modeling.ops.dispatch import Kernel
from modeling.ops.gpu.launching import Ref, array_of, launch, pad_to, round_up
from modeling.ops.gpu.registers import (
    THREADS,
    each_column,
    each_row,
    indices,
    layout_of,
    load,
    vector_layout,
)
from modeling.ops.top_k import (
    RANKING_BLOCK,
    Filters,
    Logits,
    relative_odds,
    shortlist,
    shortlisted_id,
)

MAX_LOGITS = 33 * THREADS
LOWEST, HIGHEST = np.iinfo(np.int32).min, np.iinfo(np.int32).max
INFINITY = int(np.float32(np.inf).view(np.int32))
PROBES = 4  # in a round. More would save few rounds, and each compares the whole row

# Whether a sum of weights has passed the threshold.
Passes = Callable[[Array], Array]


def _sample_top_k(
    logits: Logits, uniform: Float[Array, ""], filters: Filters, *, count: int, keeps_crossing: bool
) -> Int[Array, ""]:
    """The kernel of `sample_top_k`. A row that is too long for one block is shortlisted first."""
    blocks = None
    full_mass = None
    if len(logits) > MAX_LOGITS:
        if filters.before_top_k is not None:
            full_mass = relative_odds(logits, filters.temperature).sum()
        logits, blocks = shortlist(logits, count)
    last = len(logits) - 1
    size = round_up(len(logits), THREADS)

    def body(logits: Ref, scalars: Any, out: Ref) -> None:
        values = load(logits)
        ids = indices((size,), 0, vector_layout(size))
        uniform, filters, full_mass = jax.tree.map(lambda ref: ref[0], scalars)
        keys = _sort_keys(values)
        best = jnp.where(keys == keys.max(), ids, last).min()
        odds = relative_odds(values, filters.temperature)

        def find_crossing(
            weights: Float[Array, " N"], passes: Passes, is_needed: Bool[Array, ""] | bool = True
        ) -> tuple[Int[Array, ""], Bool[Array, " N"]]:
            """The first token at which the sum of `weights` passes, and those ranked before it."""
            weighted = jnp.where((weights > 0) & is_needed, keys, LOWEST)
            key = _search(weighted, weights, passes, LOWEST + 1, HIGHEST)
            # Of the tokens that have this logit, the lowest id ranks first.
            is_above = weighted > key
            tied_ids = jnp.where(weighted == key, -ids, LOWEST)
            by_id = jnp.where(is_above, 1, tied_ids)
            token = -_search(by_id, weights, passes, -size, 0)
            return token, (keys > key) | ((keys == key) & (ids < token))

        # Top-k.
        k = jnp.where(filters.top_k > 0, jnp.minimum(filters.top_k, count), count)
        ones = (ids >= 0).astype(jnp.float32)
        keeps_all = k > last
        kth, before = find_crossing(ones, lambda total: total >= k.astype(jnp.float32), ~keeps_all)
        filtered = jnp.where(before | (ids == kth) | keeps_all, odds, 0)

        # Top-p and min-p.
        top_k_mass = filtered.sum()
        mass = top_k_mass
        if filters.before_top_k is not None:
            uses_full_mass = filters.before_top_k > 0
            if full_mass is None:
                full_mass = odds.sum()
            mass = jnp.where(uses_full_mass, full_mass, mass)
        limit = jnp.where(filters.top_p < 1, filters.top_p * mass, jnp.inf)

        def leaves_nucleus(total: Float[Array, "*probes"]) -> Bool[Array, "*probes"]:
            return total >= limit if keeps_crossing else total > limit

        is_cut = leaves_nucleus(top_k_mass)
        crossing_id, before = find_crossing(filtered, leaves_nucleus, is_cut)
        also_in_nucleus = crossing_id if keeps_crossing else best
        in_nucleus = before | (ids == also_in_nucleus) | ~is_cut
        filtered = jnp.where(in_nucleus & (filtered >= filters.min_p), filtered, 0)

        # The draw.
        target = uniform * filtered.sum()
        is_random = filters.temperature > 0
        sampled, _ = find_crossing(filtered, lambda total: total > target, is_random)
        out[0] = jnp.where(is_random & (sampled >= 0) & (sampled <= last), sampled, best)

    def as_operand(value: Array) -> Array:
        dtype = jnp.int32 if value.dtype == bool else value.dtype
        return value.astype(dtype).reshape(1)

    scalars = jax.tree.map(as_operand, (uniform, filters, full_mass))
    run = launch(body, "sample_top_k", {"row": 1}, array_of(1, dtype=jnp.int32))
    index = run(pad_to(logits, size, value=-np.inf), scalars)[0]
    return index if blocks is None else shortlisted_id(blocks, index)


def _sort_keys(logits: Float[Array, " N"]) -> Int[Array, " N"]:
    """Integers that sort as the logits do. Even those of NaN keep clear of the type's ends."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.int32)
    return jnp.clip(jnp.where(bits < 0, bits ^ HIGHEST, bits), ~INFINITY, INFINITY)


def _search(
    keys: Int[Array, " N"], weights: Float[Array, " N"], passes: Passes, least: int, most: int
) -> Int[Array, ""]:
    """The greatest key from `least` to `most` at which the weight of all keys from it up passes.

    If none does, it is the smallest key in that range, and if the range holds no key, `HIGHEST`.
    """
    size = len(keys)
    layout = layout_of(1, size)  # a thread has all the rows of its columns
    by_row = layout.reduce(1)

    def nearest_keys(low: Int[Array, ""], high: Int[Array, ""]) -> tuple[Array, Array]:
        """The least key from `low` and the greatest up to `high`, by one reduction."""
        is_low = indices((2,), 0, by_row) == 0
        flips = each_row(jnp.where(is_low, -1, 0), size, layout)  # ~key reverses the order
        flipped = each_column(keys, 2, layout) ^ flips
        bounds = each_row(jnp.where(is_low, ~low, high), size, layout)
        nearest = jnp.where(flipped <= bounds, flipped, LOWEST).max(axis=1)
        least_key = ~jnp.where(is_low, nearest, LOWEST).max()
        greatest_key = jnp.where(is_low, LOWEST, nearest).max()
        return least_key, greatest_key

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        stride = jnp.maximum(jax.lax.div(high, PROBES + 1) - jax.lax.div(low, PROBES + 1), 1)
        probes = jnp.minimum(low + stride * (indices((PROBES,), 0, by_row) + 1), high)
        is_counted = each_column(keys, PROBES, layout) >= each_row(probes, size, layout)
        totals = jnp.where(is_counted, each_column(weights, PROBES, layout), 0).sum(axis=1)
        has_passed = passes(totals)
        low = jnp.where(has_passed, probes, low).max()
        high = jnp.where(has_passed, high, probes - 1).min()
        return nearest_keys(low, high)

    bounds = nearest_keys(jnp.int32(least), jnp.int32(most))
    key, _ = jax.lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, bounds)
    return key


def _variant(logits: Logits, *_: Any, count: int, **__: Any) -> str | None:
    return "top_k" if min(len(logits), count * RANKING_BLOCK) <= MAX_LOGITS else None


sample_top_k = Kernel(_sample_top_k, _variant)
