"""The token sampler that every family with logits uses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from modeling.sequences import take_window
from sampling import filters
from sampling.settings import Plan, Settings, hooked

History = Int[Array, "B W K"]


def empty_history(slots: int, codebooks: int, plan: Plan) -> History:
    return jnp.full((slots, plan.window, codebooks), -1, jnp.int32)


def remember(history: History, tokens: Int[Array, "B T K"], n_valid: Int[Array, " B"]) -> History:
    return take_window(jnp.concatenate([history, tokens], axis=1), n_valid, history.shape[1])


def draw_token(
    logits: Float[Array, " V"],
    history: Int[Array, " W"],
    barred: Bool[Array, " V"],
    uniforms: Float[Array, " 2"],
    settings: Settings,
    step: Int[Array, ""],
    plan: Plan,
) -> Int[Array, ""]:
    """Penalty, masks, then greedy choice or temperature, top-k, top-p, min-p and a redraw."""
    if plan.window:
        logits = filters.penalise(logits, history, settings)
    logits = jnp.where(barred, -jnp.inf, logits)
    if plan.restricts:
        logits = filters.restrict(logits, settings)
    odds, ids = filters.candidates(logits, settings, plan)
    token = ids[filters.pick(odds, uniforms[0])]
    if plan.redraws:
        generated = filters.latest(history, jnp.minimum(settings.repetition_aware_window, step))
        threshold = settings.repetition_aware_threshold
        repeats = (jnp.sum(generated & (history == token)) >= threshold) & (threshold > 0)
        second = filters.pick(filters.relative_odds(logits, settings), uniforms[1])
        token = jnp.where(settings.repetition_aware_sampling & repeats, second, token)
    return jnp.where(settings.temperature > 0, token, ids[0] if plan.ranked else logits.argmax())


def draw_tokens(
    logits: Float[Array, "B lanes K V"],
    history: History,
    barred: Bool[Array, "B K V"],
    settings: Settings,
    keys: PRNGKeyArray,
    step: Int[Array, " B"],
    plan: Plan,
) -> tuple[Int[Array, "B K"], Bool[Array, " B"]]:
    """One token for each codebook of each slot, and whether the slot's logits were finite."""
    guided = jax.vmap(filters.guide)(logits, settings.cfg_scale)
    finite = jnp.isfinite(guided.sum(axis=(1, 2)))
    if hook := plan.hooks.logits:  # with one codebook, a hook sees a plain vector
        guided = hooked(hook, guided[:, 0] if guided.shape[1] == 1 else guided, step).reshape(
            guided.shape
        )
        finite &= ~jnp.isnan(guided).any(axis=(1, 2))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (guided.shape[1], 2)))(keys)
    by_codebook = jax.vmap(lambda *args: draw_token(*args, plan=plan), (0, 1, 0, 0, None, None))
    return jax.vmap(by_codebook)(guided, history, barred, uniforms, settings, step), finite
