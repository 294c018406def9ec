"""The losses of post-training, as pure functions of log-probabilities."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Sums = dict[str, Float[Array, ""]]  # of the loss and other metrics; the caller divides by a count
# TRL's `bnpo` differs from `dapo` only by depending on how a step is cut into passes.
LossType = Literal["dapo", "bnpo", "grpo", "dr_grpo"]
RewardScale = Literal["group", "batch", "none"]

ADVANTAGE_EPSILON = 1e-4
MAX_LOG_RATIO = 20  # in the KL, or one unlikely token could overflow
# Two programs round the same weights differently, and Adam would make full steps of that noise.
MIN_LOG_RATIO = 1e-4


def are_equal(rewards: Float[np.ndarray, " takes"]) -> bool:
    """Whether `rewards` differ by no more than rounding would make them."""
    return bool(np.isclose(rewards.min(), rewards.max(), rtol=1e-6, atol=1e-9))


def advantages(
    rewards: Float[np.ndarray, "groups takes"], scale: RewardScale = "group"
) -> Float[np.ndarray, "groups takes"]:
    """Each reward less its group's mean, over the standard deviation that `scale` names.

    A reward that is NaN has no advantage, and no part in a mean or a deviation.
    """
    is_scored = ~np.isnan(rewards)
    result = np.zeros(rewards.shape)
    for group, (group_rewards, is_known) in enumerate(zip(rewards, is_scored, strict=True)):
        known = group_rewards[is_known]
        if len(known) < 2 or are_equal(known):
            continue
        divisor = 1.0
        if scale != "none":
            population = known if scale == "group" else rewards[is_scored]
            divisor = population.std(ddof=1) + ADVANTAGE_EPSILON
        result[group, is_known] = (known - known.mean()) / divisor
    return result


def token_weights(
    steps: Int[np.ndarray, " takes"], loss_type: LossType, max_steps: int
) -> Float[np.ndarray, " takes"]:
    """What each token counts for in a step's loss, in takes of so many `steps`."""
    if loss_type == "grpo":  # every take counts equally
        divisors = np.maximum(steps, 1) * len(steps)
    elif loss_type == "dr_grpo":  # the divisor does not depend on what was sampled
        divisors = np.full(len(steps), max_steps * len(steps))
    else:  # every token counts equally
        divisors = np.full(len(steps), steps.sum())
    return 1 / divisors


def grpo(
    logprobs: Float[Array, "B T"],
    old_logprobs: Float[Array, "B T"],
    reference_logprobs: Float[Array, "B T"],
    mask: Bool[Array, "B T"],
    advantages: Float[Array | np.ndarray, " B"],
    token_weights: Float[Array | np.ndarray, " B"],
    epsilon: float,
    beta: float,
) -> Sums:
    """GRPO's loss and metrics, summed over the tokens in `mask` (arXiv 2402.03300).

    The loss is `beta` times Schulman's k3 estimate of the KL, less PPO's clipped surrogate. Only
    the loss is weighted by `token_weights`.
    """
    ratio = jnp.exp(logprobs - old_logprobs)
    clipped_ratio = jnp.clip(ratio, 1 - epsilon, 1 + epsilon)
    surrogate = jnp.minimum(ratio * advantages[:, None], clipped_ratio * advantages[:, None])
    log_ratio = jnp.minimum(reference_logprobs - logprobs, MAX_LOG_RATIO)
    log_ratio = jnp.where(jnp.abs(log_ratio) < MIN_LOG_RATIO, 0, log_ratio)
    kl = jnp.exp(log_ratio) - log_ratio - 1
    per_token = {
        "loss": (beta * kl - surrogate) * token_weights[:, None],
        "kl": kl,
        "ratio": ratio,
        "clipped": ratio != clipped_ratio,
    }
    return _masked_sums(per_token, mask)


def dpo(
    logprobs: Float[Array, "pairs 2"],
    reference_logprobs: Float[Array, "pairs 2"],
    mask: Bool[Array, " pairs"],
    beta: float,
) -> Sums:
    """DPO's loss and metrics, summed over the pairs in `mask` (arXiv 2305.18290).

    The log-probabilities are those of whole takes, with the preferred one first.
    """
    preferred_reward, rejected_reward = beta * (logprobs - reference_logprobs).T
    margin = preferred_reward - rejected_reward
    per_pair = {"loss": -jax.nn.log_sigmoid(margin), "margin": margin, "accuracy": margin > 0}
    return _masked_sums(per_pair, mask)


def _masked_sums(terms: dict[str, Array], mask: Bool[Array, "..."]) -> Sums:
    return {name: jnp.sum(term, where=mask, dtype=jnp.float32) for name, term in terms.items()}
