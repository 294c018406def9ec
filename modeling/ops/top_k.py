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
    """The temperature and the filters of one draw."""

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
    """Draw one of the best `count` ids that pass the filters, or at a temperature of 0 the best."""
    odds, ids = candidates(logits, filters, count, keeps_crossing)
    return ids[jnp.where(filters.temperature > 0, pick(odds, uniform), 0)]


def candidates(
    logits: Logits, filters: Filters, count: int, keeps_crossing: bool = True
) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The odds of the best `count`, zero for those that fail a filter, and their ids.

    Unless it `keeps_crossing`, the token that crosses top-p is dropped, if it is not the best.
    """
    values, ids = rank(logits, count)
    ranks = jnp.arange(len(ids))
    in_top_k = (ranks < filters.top_k) | (filters.top_k <= 0)
    odds = jnp.where(in_top_k, relative_odds(values, filters.temperature), 0)
    mass = odds.sum()
    if filters.before_top_k is not None:
        full_mass = relative_odds(logits, filters.temperature).sum()
        mass = jnp.where(filters.before_top_k, full_mass, mass)
    if keeps_crossing:
        in_nucleus = jnp.cumsum(odds / mass) - odds / mass < filters.top_p
    else:
        in_nucleus = (jnp.cumsum(odds) <= filters.top_p * mass) | (ranks == 0)
    passes = (in_nucleus | (filters.top_p >= 1)) & (odds >= filters.min_p)
    return jnp.where(passes, odds, 0), ids


def rank(logits: Logits, count: int) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The best logits and their ids, best first; of equal logits the lower id comes first."""
    if 4 * count * RANKING_BLOCK > len(logits):
        values, ids = jax.lax.top_k(logits, min(count, len(logits)))
        return values, ids
    if cpu.suits_top_k(logits):
        ids = cpu.top_k_ids(logits, count)
        return logits[ids], ids
    values, blocks = shortlist(logits, count)
    values, index = jax.lax.top_k(values, count)
    return values, shortlisted_id(blocks, index)


def shortlist(logits: Logits, count: int) -> tuple[Float[Array, " N"], Int[Array, " count"]]:
    """The logits of the `count` blocks whose maxima are greatest, and those blocks' indices.

    The best `count` logits must lie in them, and they are far fewer than the whole row.
    """
    padded = jnp.pad(logits, (0, -len(logits) % RANKING_BLOCK), constant_values=-jnp.inf)
    blocks = padded.reshape(-1, RANKING_BLOCK)
    _, best_blocks = jax.lax.top_k(blocks.max(axis=1), count)
    best_blocks = jnp.sort(best_blocks)
    return blocks[best_blocks].reshape(-1), best_blocks


def shortlisted_id(blocks: Int[Array, " count"], index: Int[Array, "*N"]) -> Int[Array, "*N"]:
    """The token id at an index into the logits that `shortlist` gives."""
    return blocks[index // RANKING_BLOCK] * RANKING_BLOCK + index % RANKING_BLOCK


def relative_odds(
    logits: Float[Array, " N"], temperature: Float[Array, ""] | float
) -> Float[Array, " N"]:
    """The probabilities at `temperature`, divided by the greatest of them."""
    return jnp.exp((logits - logits.max()) / jnp.maximum(temperature, 1e-30))


def pick(odds: Float[Array, " N"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Draw an index in proportion to `odds`. One of zero odds never comes, even by rounding."""
    cumulative = jnp.where(odds > 0, jnp.cumsum(odds), 0)
    return jnp.argmax(cumulative > uniform * cumulative.max())
