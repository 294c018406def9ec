"""The steps from one row of logits to one token. `sampling.sampler` puts them in order."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.ops.top_k import Filters, pick, relative_odds, sample_top_k
from sampling.settings import SamplerSpec, Settings

Logits = Float[Array, " V"]
History = Int[Array, " W"]  # oldest first, and negative where there is no token


def guide(
    logits: Float[Array, "branches ..."], scale: Float[Array, ""] | float
) -> Float[Array, "..."]:
    """Classifier-free guidance, written so that a scale of 1 leaves the first branch exactly."""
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


def bar(logits: Logits, barred: Bool[Array, " V"] | Int[Array, " N"]) -> Logits:
    """Rule out the tokens of a mask, or those with these ids. An id past the end is none."""
    if barred.dtype == bool:
        return jnp.where(barred, -jnp.inf, logits)
    return logits.at[barred].set(-jnp.inf, mode="drop")


def restrict(logits: Logits, settings: Settings) -> Logits:
    """Keep the allowed range, both ends included, and the one special token."""
    ids, low, high = jnp.arange(len(logits)), settings.allowed_token_min, settings.allowed_token_max
    allowed = ((ids >= low) & (ids <= high)) | (ids == settings.allowed_special_token)
    return jnp.where(allowed | (low < 0) | (high < 0), logits, -jnp.inf)


def sample(
    logits: Logits, uniform: Float[Array, ""], settings: Settings, spec: SamplerSpec
) -> Int[Array, ""]:
    """Greedy choice, or temperature, top-k, top-p and min-p."""
    if spec.top_k_bucket:
        own = filters_of(settings, spec)
        return sample_top_k(logits, uniform, own, count=spec.top_k_bucket, keeps_crossing=True)
    odds = relative_odds(logits, settings.temperature)
    sampled = pick(jnp.where(odds >= settings.min_p, odds, 0), uniform)
    return jnp.where(settings.temperature > 0, sampled, logits.argmax())


def filters_of(settings: Settings, spec: SamplerSpec) -> Filters:
    before_top_k = settings.compact_sorted_multinomial if spec.compacts else None
    return Filters(
        settings.temperature, settings.top_k, settings.top_p, settings.min_p, before_top_k
    )
