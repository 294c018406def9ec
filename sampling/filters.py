"""The steps from one row of logits to one token. `sampling.sampler` puts them in order."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sampling.settings import Plan, Settings

Logits = Float[Array, " V"]
History = Int[Array, " W"]  # oldest first, and negative where there is no token

RANKING_BLOCK = 16


def guide(
    logits: Float[Array, "lanes ..."], scale: Float[Array, ""] | float
) -> Float[Array, "..."]:
    """Classifier-free guidance, written so that a scale of 1 leaves the first lane exactly."""
    return logits[0] if len(logits) == 1 else logits[0] + (scale - 1) * (logits[0] - logits[1])


def latest(history: History, count: Int[Array, ""] | int) -> Bool[Array, " W"]:
    return (jnp.arange(len(history)) >= len(history) - count) & (history >= 0)


def is_repeated(
    token: Int[Array, ""], history: History, counted: Bool[Array, " W"], settings: Settings
) -> Bool[Array, ""]:
    threshold = settings.repetition_aware_threshold
    is_frequent = (jnp.sum(counted & (history == token)) >= threshold) & (threshold > 0)
    return is_frequent & settings.repetition_aware_sampling


def penalise(logits: Logits, history: History, settings: Settings) -> Logits:
    """Each distinct token of the window is penalised once, however often it occurs."""
    seen = jnp.where(latest(history, settings.repetition_window), history, len(logits))
    values, penalty = logits.at[seen].get(mode="clip"), settings.repetition_penalty
    lowered = jnp.where(values > 0, values / penalty, values * penalty)
    return logits.at[seen].set(lowered, mode="drop")


def restrict(logits: Logits, settings: Settings) -> Logits:
    """Keep the allowed range, both ends included, and the one special token."""
    ids, low, high = jnp.arange(len(logits)), settings.allowed_token_min, settings.allowed_token_max
    allowed = ((ids >= low) & (ids <= high)) | (ids == settings.allowed_special_token)
    return jnp.where(allowed | (low < 0) | (high < 0), logits, -jnp.inf)


def rank(logits: Logits, count: int) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The best logits and their ids, best first; of equal logits the lower id comes first."""
    if 4 * count * RANKING_BLOCK > len(logits):
        values, ids = jax.lax.top_k(logits, min(count, len(logits)))
        return values, ids
    # The best `count` lie in the `count` blocks with the greatest maxima, which are quick to find.
    padded = jnp.pad(logits, (0, -len(logits) % RANKING_BLOCK), constant_values=-jnp.inf)
    blocks = padded.reshape(-1, RANKING_BLOCK)
    best_blocks = jnp.sort(jax.lax.top_k(blocks.max(axis=1), count)[1])
    values, at = jax.lax.top_k(blocks[best_blocks].reshape(-1), count)
    return values, best_blocks[at // RANKING_BLOCK] * RANKING_BLOCK + at % RANKING_BLOCK


def relative_odds(logits: Float[Array, " N"], settings: Settings) -> Float[Array, " N"]:
    """Tempered probabilities over the greatest of them."""
    return jnp.exp((logits - logits.max()) / jnp.maximum(settings.temperature, 1e-30))


def candidates(
    logits: Logits, settings: Settings, plan: Plan
) -> tuple[Float[Array, " N"], Int[Array, " N"]]:
    """The candidates' odds, zero for those that fail top-k, top-p or min-p, and their ids."""
    if not plan.ranked:
        odds = relative_odds(logits, settings)
        return jnp.where(odds >= settings.min_p, odds, 0), jnp.arange(len(logits))
    values, ids = rank(logits, plan.ranked)
    in_top_k = (jnp.arange(len(ids)) < settings.top_k) | (settings.top_k <= 0)
    odds = jnp.where(in_top_k, relative_odds(values, settings), 0)
    mass = odds.sum()
    if plan.compacts:
        whole = relative_odds(logits, settings).sum()
        mass = jnp.where(settings.compact_sorted_multinomial, whole, mass)
    before = jnp.cumsum(odds / mass) - odds / mass
    in_nucleus = (before < settings.top_p) | (settings.top_p >= 1)
    return jnp.where(in_nucleus & (odds >= settings.min_p), odds, 0), ids


def pick(odds: Float[Array, " N"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """An index drawn in proportion to `odds`. One of zero odds is never drawn, even by rounding."""
    running = jnp.where(odds > 0, jnp.cumsum(odds), 0)
    return jnp.argmax(running > uniform * running.max())
