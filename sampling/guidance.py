"""Classifier-free guidance (CFG) and its variants, for one slot's logits or velocities."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from sampling.settings import Hooks, Settings, Step, call_hook

Prediction = Float[Array, "... N"]
Time = Float[Array, ""] | None  # of the flow, from 0 at the noise to 1


def is_guided_at(settings: Settings, step: Step, time: Time = None) -> Bool[Array, ""] | bool:
    """Whether this step and time lie in the guidance interval (arXiv 2404.07724)."""
    inside: Bool[Array, ""] | bool = True
    if settings.cfg_start is not None:
        inside &= step >= settings.cfg_start
    if settings.cfg_end is not None:
        inside &= step < settings.cfg_end
    if time is not None and settings.cfg_time_start is not None:
        inside &= time >= settings.cfg_time_start
    if time is not None and settings.cfg_time_end is not None:
        inside &= time < settings.cfg_time_end
    return inside


def is_linear(settings: Settings, hooks: Hooks) -> bool:
    """Whether guiding the input of a linear head gives the same as guiding its output."""
    return hooks.guidance is None and settings.cfg_rescale is None


def rescale(guided: Prediction, cond: Prediction, share: Float[Array, ""] | float) -> Prediction:
    """Scale `guided` a `share` of the way back to the conditional spread (arXiv 2305.08891)."""
    spread = jnp.std(guided, where=jnp.isfinite(guided))
    return guided * (1 + share * (jnp.std(cond) / jnp.maximum(spread, 1e-20) - 1))


def apply_guidance(
    cond: Prediction,
    uncond: Prediction,
    settings: Settings,
    step: Step,
    hooks: Hooks,
    time: Time = None,
) -> Prediction:
    """Mix the conditional and the unconditional prediction, by the guidance hook or else by CFG.

    The unguided `cfg_scale` is 1 for logits, and 0 for a flow, which has a `time`.
    """
    if hooks.guidance:
        offered = {"cfg_scale": settings.cfg_scale, "time": time, **(settings.extra_args or {})}
        mixed = call_hook(hooks.guidance, cond, uncond, step, **offered).astype(cond.dtype)
    else:
        weight = settings.cfg_scale - 1 if time is None else settings.cfg_scale
        mixed = cond + weight * (cond - uncond)
    if settings.cfg_rescale is not None:
        mixed = rescale(mixed, cond, settings.cfg_rescale)
    inside = is_guided_at(settings, step, time)
    return mixed if inside is True else jnp.where(inside, mixed, cond)
