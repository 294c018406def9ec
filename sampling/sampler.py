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
    return jnp.full((slots, spec.window, codebooks), -1, jnp.int32)


def remember(history: History, tokens: Int[Array, "B T K"], n_valid: Int[Array, " B"]) -> History:
    return take_window(jnp.concatenate([history, tokens], axis=1), n_valid, history.shape[1])


def resample_unfiltered(
    logits: filters.Logits,
    history: filters.History,
    token: Int[Array, ""],
    uniform: Float[Array, ""],
    settings: Settings,
    step: Int[Array, ""],
) -> Int[Array, ""]:
    """audio.cpp's rule: only generated tokens count, and the second sample has no filter."""
    generated = filters.latest(history, jnp.minimum(settings.repetition_aware_window, step))
    repeats = filters.is_repeated(token, history, generated, settings) & (settings.temperature > 0)
    return jnp.where(repeats, pick(relative_odds(logits, settings.temperature), uniform), token)


def sample_token(
    logits: Float[Array, " V"],
    history: Int[Array, " W"],
    barred: Bool[Array, " V"] | Int[Array, " N"],
    uniforms: Float[Array, " 2"],
    settings: Settings,
    step: Int[Array, ""],
    spec: SamplerSpec,
    resample: Resample = resample_unfiltered,
) -> Int[Array, ""]:
    """Penalty, masks, then greedy choice or temperature, top-k, top-p, min-p and resampling."""
    if spec.window:
        logits = filters.penalise(logits, history, settings)
    logits = filters.bar(logits, barred)
    if spec.masks_vocab:
        logits = filters.restrict(logits, settings)
    token = filters.sample(logits, uniforms[0], settings, spec)
    return (
        resample(logits, history, token, uniforms[1], settings, step) if spec.resamples else token
    )


def guide_slots(
    branches: Float[Array, "B branches ..."],
    settings: Settings,
    step: Int[Array, " B"],
    spec: SamplerSpec,
) -> Float[Array, "B ..."]:
    if branches.shape[1] == 1:
        return branches[:, 0]
    guide = jax.vmap(partial(guidance.guided, hooks=spec.hooks))
    return guide(branches[:, 0], branches[:, 1], settings, step)


def sample_tokens(
    logits: Float[Array, "B branches K V"],
    history: History,
    barred: Bool[Array, "B K V"] | Int[Array, "B K N"],
    settings: Settings,
    keys: PRNGKeyArray,
    step: Int[Array, " B"],
    spec: SamplerSpec,
    resample: Resample = resample_unfiltered,
) -> tuple[Int[Array, "B K"], Bool[Array, " B"]]:
    """One token for each codebook of each slot, and whether the slot's logits were finite."""
    finite = jnp.isfinite(logits.sum(axis=(1, 2, 3)))
    shown = logits[:, :, 0] if logits.shape[2] == 1 else logits  # a hook sees a plain vector
    guided = hooked(spec.hooks.logits, guide_slots(shown, settings, step, spec), step, settings)
    guided = guided.reshape(len(logits), *logits.shape[2:])
    if spec.hooks.logits or spec.hooks.guidance:
        finite &= ~jnp.isnan(guided).any(axis=(1, 2))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (guided.shape[1], 2)))(keys)
    by_codebook = jax.vmap(
        partial(sample_token, spec=spec, resample=resample), (0, 1, 0, 0, None, None)
    )
    return by_slot(jax.vmap(by_codebook), guided, history, barred, uniforms, settings, step), finite
