"""Sampling from the best of a row of logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.ops import cpu
from modeling.ops.dispatch import operation

Logits = Float[Array, " V"]

RANKING_BLOCK = 16


class Filters(NamedTuple):
    temperature: Float[Array, ""] | float
    top_k: Int[Array, ""] | int  # 0 is off
    top_p: Float[Array, ""] | float
    min_p: Float[Array, ""] | float
    # Whether top-p is measured on the mass before top-k. None spares the sum of all the odds.
    before_top_k: Bool[Array, ""] | bool | None = None


@operation
def sample_top_k(
    logits: Logits, uniform: Float[Array, ""], filters: Filters, *, count: int, keeps_crossing: bool
) -> Int[Array, ""]:
    """One of the best `count` that pass the filters, or at a temperature of 0 the best."""
    odds, ids = candidates(logits, filters, count, keeps_crossing)
    return ids[jnp.where(filters.temperature > 0, pick(odds, uniform), 0)]


def candidates(
    logits: Logits, filters: Filters, count: int, keeps_crossing: bool = True
) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The odds of the best `count`, zero for those that fail a filter, and their ids.

    Unless it `keeps_crossing`, the token that crosses top-p is dropped, if it is not the best.
    """
    values, ids = rank(logits, count)
    places = jnp.arange(len(ids))
    in_top_k = (places < filters.top_k) | (filters.top_k <= 0)
    odds = jnp.where(in_top_k, relative_odds(values, filters.temperature), 0)
    mass = odds.sum()
    if filters.before_top_k is not None:
        whole = relative_odds(logits, filters.temperature).sum()
        mass = jnp.where(filters.before_top_k, whole, mass)
    if keeps_crossing:
        in_nucleus = jnp.cumsum(odds / mass) - odds / mass < filters.top_p
    else:
        in_nucleus = (jnp.cumsum(odds) <= filters.top_p * mass) | (places == 0)
    is_kept = (in_nucleus | (filters.top_p >= 1)) & (odds >= filters.min_p)
    return jnp.where(is_kept, odds, 0), ids


def rank(logits: Logits, count: int) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The best logits and their ids, best first; of equal logits the lower id comes first."""
    if 4 * count * RANKING_BLOCK > len(logits):
        values, ids = jax.lax.top_k(logits, min(count, len(logits)))
        return values, ids
    if cpu.suits_top_k(logits):
        ids = cpu.top_k_ids(logits, count)
        return logits[ids], ids
    values, blocks = shortlist(logits, count)
    values, at = jax.lax.top_k(values, count)
    return values, shortlisted_id(blocks, at)


def shortlist(logits: Logits, count: int) -> tuple[Float[Array, " N"], Int[Array, " count"]]:
    """The best `count` lie in the `count` blocks whose maxima are greatest. Those are few."""
    padded = jnp.pad(logits, (0, -len(logits) % RANKING_BLOCK), constant_values=-jnp.inf)
    blocks = padded.reshape(-1, RANKING_BLOCK)
    best_blocks = jnp.sort(jax.lax.top_k(blocks.max(axis=1), count)[1])
    return blocks[best_blocks].reshape(-1), best_blocks


def shortlisted_id(blocks: Int[Array, " count"], at: Int[Array, "*N"]) -> Int[Array, "*N"]:
    return blocks[at // RANKING_BLOCK] * RANKING_BLOCK + at % RANKING_BLOCK


def relative_odds(
    logits: Float[Array, " N"], temperature: Float[Array, ""] | float
) -> Float[Array, " N"]:
    """Tempered probabilities over the greatest of them."""
    return jnp.exp((logits - logits.max()) / jnp.maximum(temperature, 1e-30))


def pick(odds: Float[Array, " N"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """An index, in proportion to `odds`. One of zero odds never comes, even by rounding."""
    running = jnp.where(odds > 0, jnp.cumsum(odds), 0)
    return jnp.argmax(running > uniform * running.max())
