"""The training loss and the log-probabilities of a batch, as pure functions."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from audex_jax.common.errors import InputError
from modeling.weights import Params
from sampling.scoring import Batch, Policy, ScoredHead, nll


def loss(
    head: ScoredHead, params: Params, batch: Batch, remat: bool, reduction: str
) -> Float[Array, "..."]:
    """Return the loss of each step of speech, or their mean or sum."""
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction should be mean, sum or none, not {reduction!r:.40}")
    score, extra = nll(head, params, batch, remat)
    step_losses = score + extra
    if reduction == "none":
        return step_losses
    if reduction == "sum":
        return jnp.sum(step_losses)
    return jnp.sum(step_losses) / batch.loss_mask.sum()


def logprobs(
    head: ScoredHead, params: Params, batch: Batch, policy: Policy | None, remat: bool
) -> tuple[Float[Array, "B T-1"], Bool[Array, "B T-1"]]:
    """Return each step's log-probability under `policy`, and a mask of the steps of speech."""
    return -nll(head, params, batch, remat, policy).score, batch.loss_mask[:, 1:]


def policy_for(batch: Batch, temperature: Any, cfg_scale: Any, as_sampled: bool) -> Policy | None:
    """Return the policy that the arguments of `TTS.logprobs` ask for, or None for raw logits."""
    policy = batch.sampled_under if as_sampled else None
    if temperature is None and cfg_scale is None:
        return policy
    slots, length = batch.loss_mask.shape
    policy = policy or Policy(temperature=jnp.ones(slots))
    if temperature is not None:
        policy = policy._replace(temperature=jnp.ones(slots) * jnp.asarray(temperature))
    if cfg_scale is not None:
        scales = jnp.asarray(cfg_scale).reshape(-1, 1)
        policy = policy._replace(cfg_scale=jnp.broadcast_to(scales, (slots, length - 1)))
    return policy
