"""Top-k, top-p and the draw, with no sort.

Each is a search for the token at which a sum in rank order passes a threshold. That token's logit
is found bit by bit, and then its id among those that tie, while the row stays in registers.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from modeling.ops.dispatch import Kernel
from modeling.ops.gpu.launching import Ref, array_of, launch, padded, round_up
from modeling.ops.gpu.registers import THREADS, indices, load, vector_layout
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
        bits = jax.lax.bitcast_convert_type(values, jnp.int32)
        keys = jnp.where(bits < 0, bits ^ HIGHEST, bits)  # whole numbers in the logits' order
        best = jnp.where(keys == keys.max(), ids, last).min()
        odds = relative_odds(values, filters.temperature)

        def crossing(weights: Array, passes: Callable[[Array], Array]) -> tuple[Array, Array]:
            """The first token at which the sum of `weights` passes, and those ranked before it."""

            def mass(is_counted: Bool[Array, " N"]) -> Float[Array, ""]:
                return jnp.where(is_counted, weights, 0).sum()

            key = _greatest(lambda key: passes(mass(keys >= key)), LOWEST, 32)

            def before(id: Int[Array, ""]) -> Bool[Array, " N"]:
                return (keys > key) | ((keys == key) & (ids < id))

            id = _greatest(lambda id: ~passes(mass(before(id))), 0, size.bit_length())
            return id, before(id)

        def up_to(id: Int[Array, ""], before: Bool[Array, " N"]) -> Bool[Array, " N"]:
            return before | (ids == id)

        k = jnp.where(filters.top_k > 0, jnp.minimum(filters.top_k, count), count)
        ones = (ids >= 0).astype(jnp.float32)
        kept = jnp.where(up_to(*crossing(ones, lambda n: n >= k.astype(jnp.float32))), odds, 0)
        mass = kept.sum()
        if filters.before_top_k is not None:
            mass = jnp.where(filters.before_top_k > 0, odds.sum() if whole is None else whole, mass)
        limit = jnp.where(filters.top_p < 1, filters.top_p * mass, jnp.inf)
        if keeps_crossing:
            in_nucleus = up_to(*crossing(kept, lambda total: total >= limit))
        else:
            in_nucleus = up_to(best, crossing(kept, lambda total: total > limit)[1])
        kept = jnp.where(in_nucleus & (kept >= filters.min_p), kept, 0)
        target = uniform * kept.sum()
        sampled, _ = crossing(kept, lambda total: total > target)
        out[0] = jnp.where((filters.temperature > 0) & (sampled <= last), sampled, best)

    def scalar(value: Array) -> Array:
        return value.astype(jnp.int32 if value.dtype == bool else value.dtype).reshape(1)

    scalars = jax.tree.map(scalar, (uniform, filters, whole))
    run = launch(body, "sample_top_k", {"row": 1}, array_of(1, dtype=jnp.int32))
    at = run(padded(logits, size, value=-np.inf), scalars)[0]
    return at if blocks is None else shortlisted_id(blocks, at)


def _greatest(holds: Callable[[Array], Array], least: int, bits: int) -> Int[Array, ""]:
    """The greatest number from `least` for which `holds`, as it does for all smaller ones."""

    def refine(index: Int[Array, ""], found: Int[Array, ""]) -> Int[Array, ""]:
        higher = found ^ (1 << (bits - 1 - index))
        return jnp.where(holds(higher), higher, found)

    return jax.lax.fori_loop(0, bits, refine, jnp.int32(least))


def _variant(logits: Logits, *_: Any, count: int, **__: Any) -> str | None:
    return "top_k" if min(len(logits), count * RANKING_BLOCK) <= MAX_LOGITS else None


sample_top_k = Kernel(_sample_top_k, _variant)
