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
from modeling.ops.gpu.launching import Ref, array_of, launch, padded, round_up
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

Passes = Callable[[Array], Array]


def _sample_top_k(
    logits: Logits, uniform: Float[Array, ""], filters: Filters, *, count: int, keeps_crossing: bool
) -> Int[Array, ""]:
    blocks = whole = None
    if len(logits) > MAX_LOGITS:
        if filters.before_top_k is not None:
            whole = relative_odds(logits, filters.temperature).sum()
        logits, blocks = shortlist(logits, count)
    last, size = len(logits) - 1, round_up(len(logits), THREADS)

    def body(logits: Ref, scalars: Any, out: Ref) -> None:
        values, ids = load(logits), indices((size,), 0, vector_layout(size))
        uniform, filters, whole = jax.tree.map(lambda ref: ref[0], scalars)
        keys = _ordered(values)
        best = jnp.where(keys == keys.max(), ids, last).min()
        odds = relative_odds(values, filters.temperature)

        def crossing(
            weights: Float[Array, " N"], passes: Passes, is_needed: Bool[Array, ""] | bool = True
        ) -> tuple[Int[Array, ""], Bool[Array, " N"]]:
            """The first token at which the sum of `weights` passes, and those ranked before it."""
            weighted = jnp.where((weights > 0) & is_needed, keys, LOWEST)
            key = _search(weighted, weights, passes, LOWEST + 1, HIGHEST)
            # Of the tokens that have this logit, the lowest id ranks first.
            by_id = jnp.where(weighted > key, 1, jnp.where(weighted == key, -ids, LOWEST))
            token = -_search(by_id, weights, passes, -size, 0)
            return token, (keys > key) | ((keys == key) & (ids < token))

        k = jnp.where(filters.top_k > 0, jnp.minimum(filters.top_k, count), count)
        ones, keeps_all = (ids >= 0).astype(jnp.float32), k > last
        kth, before = crossing(ones, lambda total: total >= k.astype(jnp.float32), ~keeps_all)
        kept = jnp.where(before | (ids == kth) | keeps_all, odds, 0)
        mass = kept_mass = kept.sum()
        if filters.before_top_k is not None:
            mass = jnp.where(filters.before_top_k > 0, odds.sum() if whole is None else whole, mass)
        limit = jnp.where(filters.top_p < 1, filters.top_p * mass, jnp.inf)

        def leaves_nucleus(total: Float[Array, "*probes"]) -> Bool[Array, "*probes"]:
            return total >= limit if keeps_crossing else total > limit

        is_cut = leaves_nucleus(kept_mass)
        crosser, before = crossing(kept, leaves_nucleus, is_cut)
        in_nucleus = before | (ids == (crosser if keeps_crossing else best)) | ~is_cut
        kept = jnp.where(in_nucleus & (kept >= filters.min_p), kept, 0)
        target, is_random = uniform * kept.sum(), filters.temperature > 0
        sampled, _ = crossing(kept, lambda total: total > target, is_random)
        out[0] = jnp.where(is_random & (sampled >= 0) & (sampled <= last), sampled, best)

    def scalar(value: Array) -> Array:
        return value.astype(jnp.int32 if value.dtype == bool else value.dtype).reshape(1)

    scalars = jax.tree.map(scalar, (uniform, filters, whole))
    run = launch(body, "sample_top_k", {"row": 1}, array_of(1, dtype=jnp.int32))
    at = run(padded(logits, size, value=-np.inf), scalars)[0]
    return at if blocks is None else shortlisted_id(blocks, at)


def _ordered(logits: Float[Array, " N"]) -> Int[Array, " N"]:
    """Whole numbers in the logits' order. Even NaN's keep clear of the type's ends."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.int32)
    return jnp.clip(jnp.where(bits < 0, bits ^ HIGHEST, bits), ~INFINITY, INFINITY)


def _search(
    keys: Int[Array, " N"], weights: Float[Array, " N"], passes: Passes, least: int, most: int
) -> Int[Array, ""]:
    """The greatest key from `least` to `most` at which the weight of the keys so great passes.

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
        return ~jnp.where(is_low, nearest, LOWEST).max(), jnp.where(is_low, LOWEST, nearest).max()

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
    return jax.lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, bounds)[0]


def _variant(logits: Logits, *_: Any, count: int, **__: Any) -> str | None:
    return "top_k" if min(len(logits), count * RANKING_BLOCK) <= MAX_LOGITS else None


sample_top_k = Kernel(_sample_top_k, _variant)
