"""The training loss and the log-probabilities of a batch, as pure functions."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from audex_jax.common.errors import InputError
from modeling.ops.dispatch import Backend, using
from modeling.weights import Params, dtype_of
from sampling.scoring import NLL, Batch, Policy, ScoredHead, nll


def nll_on(
    backend: Backend,
    head: ScoredHead,
    params: Params,
    batch: Batch,
    remat: bool = False,
    policy: Policy | None = None,
) -> NLL:
    """Return the NLL of each row, as a model that was loaded with `backend` scores and trains.

    That takes none of our GPU kernels, which are for decoding. Weights in float32 stay exact.
    """
    is_exact = dtype_of(params) == "float32"
    library = None if is_exact else backend.cacheless_attention
    with using(Backend(backend.platform, cacheless_attention=library, rounds_adapters=True)):
        return nll(head, params, batch, remat, policy)


def loss(
    backend: Backend, head: ScoredHead, params: Params, batch: Batch, remat: bool, reduction: str
) -> Float[Array, "..."]:
    """Return the loss of each step of speech, or their mean or sum."""
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction should be mean, sum or none, not {reduction!r:.40}")
    score, extra = nll_on(backend, head, params, batch, remat)
    step_losses = score + extra
    if reduction == "none":
        return step_losses
    if reduction == "sum":
        return jnp.sum(step_losses)
    return jnp.sum(step_losses) / batch.loss_mask.sum()


def logprobs(
    backend: Backend,
    head: ScoredHead,
    params: Params,
    batch: Batch,
    policy: Policy | None,
    remat: bool,
) -> tuple[Float[Array, "B T-1"], Bool[Array, "B T-1"]]:
    """Return each step's log-probability under `policy`, and a mask of the steps of speech."""
    return -nll_on(backend, head, params, batch, remat, policy).score, batch.loss_mask[:, 1:]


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
