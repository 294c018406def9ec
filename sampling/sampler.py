"""The token sampler that every family with logits uses."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from modeling.ops.top_k import pick, relative_odds
from modeling.parallel import by_slot
from modeling.sequences import take_window
from sampling import filters, guidance
from sampling.settings import SamplerSpec, Settings, hooked

History = Int[Array, "B W K"]
Resample = Callable[..., Int[Array, ""]]  # like `resample_unfiltered`


def empty_history(slots: int, codebooks: int, spec: SamplerSpec) -> History:
    """Return a window of recent tokens that holds none yet."""
    return jnp.full((slots, spec.window, codebooks), -1, jnp.int32)


def update_history(
    history: History, tokens: Int[Array, "B T K"], n_valid: Int[Array, " B"]
) -> History:
    """Slide each slot's window past the first `n_valid` of `tokens`."""
    return take_window(jnp.concatenate([history, tokens], axis=1), n_valid, history.shape[1])


def resample_unfiltered(
    logits: filters.Logits,
    history: filters.History,
    token: Int[Array, ""],
    uniform: Float[Array, ""],
    settings: Settings,
    step: Int[Array, ""],
) -> Int[Array, ""]:
    """Sample again if `token` repeats, by audio.cpp's rule.

    Only generated tokens count, and the second sample has no filter.
    """
    generated = filters.window_mask(history, jnp.minimum(settings.repetition_aware_window, step))
    repeats = filters.is_repeated(token, history, generated, settings) & (settings.temperature > 0)
    return jnp.where(repeats, pick(relative_odds(logits, settings.temperature), uniform), token)


def sample_token(
    logits: Float[Array, " V"],
    history: Int[Array, " W"],
    masked: Bool[Array, " V"] | Int[Array, " N"],
    uniforms: Float[Array, " 2"],
    settings: Settings,
    step: Int[Array, ""],
    spec: SamplerSpec,
    resample: Resample = resample_unfiltered,
) -> Int[Array, ""]:
    """Apply the penalty and the masks, sample a token, and sample again if it repeats."""
    if spec.window:
        logits = filters.penalise(logits, history, settings)
    logits = filters.mask_tokens(logits, masked)
    if spec.masks_vocab:
        logits = filters.restrict(logits, settings)
    token = filters.sample(logits, uniforms[0], settings, spec)
    if spec.resamples:
        token = resample(logits, history, token, uniforms[1], settings, step)
    return token


def guide_slots(
    branches: Float[Array, "B branches ..."],
    settings: Settings,
    step: Int[Array, " B"],
    spec: SamplerSpec,
) -> Float[Array, "B ..."]:
    """Mix each slot's branches into one prediction."""
    if branches.shape[1] == 1:
        return branches[:, 0]
    guide = jax.vmap(partial(guidance.apply_guidance, hooks=spec.hooks))
    return guide(branches[:, 0], branches[:, 1], settings, step)


def sample_tokens(
    logits: Float[Array, "B branches K V"],
    history: History,
    masked: Bool[Array, "B K V"] | Int[Array, "B K N"],
    settings: Settings,
    keys: PRNGKeyArray,
    step: Int[Array, " B"],
    spec: SamplerSpec,
    resample: Resample = resample_unfiltered,
) -> tuple[Int[Array, "B K"], Bool[Array, " B"]]:
    """Sample a token for each codebook of each slot. Also returns whose logits were finite."""
    slots, _, codebooks, vocab_size = logits.shape
    is_finite = jnp.isfinite(logits.sum(axis=(1, 2, 3)))

    if codebooks == 1:  # so that a hook sees a plain vector
        logits = logits[:, :, 0]
    guided = guide_slots(logits, settings, step, spec)
    guided = hooked(spec.hooks.logits, guided, step, settings)
    guided = guided.reshape(slots, codebooks, vocab_size)
    if spec.hooks.logits or spec.hooks.guidance:
        is_finite &= ~jnp.isnan(guided).any(axis=(1, 2))

    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (codebooks, 2)))(keys)
    sample_one = partial(sample_token, spec=spec, resample=resample)
    sample_codebooks = jax.vmap(sample_one, in_axes=(0, 1, 0, 0, None, None))
    tokens = by_slot(jax.vmap(sample_codebooks), guided, history, masked, uniforms, settings, step)
    return tokens, is_finite
