"""The steps from one row of logits to one token. `sampling.sampler` puts them in order."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.ops.top_k import Filters, pick, relative_odds, sample_top_k
from sampling.settings import SamplerSpec, Settings

Logits = Float[Array, " V"]
History = Int[Array, " W"]  # oldest first, and negative where there is no token


def window_mask(history: History, count: Int[Array, ""] | int) -> Bool[Array, " W"]:
    """Return where `history` holds one of its last `count` tokens."""
    return (jnp.arange(len(history)) >= len(history) - count) & (history >= 0)


def is_repeated(
    token: Int[Array, ""], history: History, in_window: Bool[Array, " W"], settings: Settings
) -> Bool[Array, ""]:
    """Whether `token` occurs often enough in the window for repetition-aware sampling to act."""
    threshold = settings.repetition_aware_threshold
    is_frequent = (jnp.sum(in_window & (history == token)) >= threshold) & (threshold > 0)
    return is_frequent & settings.repetition_aware_sampling


def penalise(logits: Logits, history: History, settings: Settings) -> Logits:
    """Apply the repetition penalty, once to each distinct token of the window."""
    seen_ids = jnp.where(window_mask(history, settings.repetition_window), history, len(logits))
    seen_logits = logits.at[seen_ids].get(mode="clip")
    penalty = settings.repetition_penalty
    lowered = jnp.where(seen_logits > 0, seen_logits / penalty, seen_logits * penalty)
    return logits.at[seen_ids].set(lowered, mode="drop")


def mask_tokens(logits: Logits, masked: Bool[Array, " V"] | Int[Array, " N"]) -> Logits:
    """Rule out the tokens of a mask, or those with these ids. An id past the end is ignored."""
    if masked.dtype == bool:
        return jnp.where(masked, -jnp.inf, logits)
    return logits.at[masked].set(-jnp.inf, mode="drop")


def restrict(logits: Logits, settings: Settings) -> Logits:
    """Keep the allowed range, both ends included, and the one special token."""
    ids = jnp.arange(len(logits))
    low, high = settings.allowed_token_min, settings.allowed_token_max
    allowed = ((ids >= low) & (ids <= high)) | (ids == settings.allowed_special_token)
    return jnp.where(allowed | (low < 0) | (high < 0), logits, -jnp.inf)


def sample(
    logits: Logits, uniform: Float[Array, ""], settings: Settings, spec: SamplerSpec
) -> Int[Array, ""]:
    """Choose a token greedily, or sample one under temperature, top-k, top-p and min-p."""
    if spec.top_k_bucket:
        filters = filters_of(settings, spec)
        return sample_top_k(logits, uniform, filters, count=spec.top_k_bucket, keeps_crossing=True)
    odds = relative_odds(logits, settings.temperature)
    sampled = pick(jnp.where(odds >= settings.min_p, odds, 0), uniform)
    return jnp.where(settings.temperature > 0, sampled, logits.argmax())


def filters_of(settings: Settings, spec: SamplerSpec) -> Filters:
    """Return the settings that `sample_top_k` takes."""
    return Filters(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        before_top_k=settings.compact_sorted_multinomial if spec.compacts else None,
    )
