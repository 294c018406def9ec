"""The losses of post-training, as pure functions of log-probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Sums = dict[str, Float[Array, ""]]  # of the loss and other metrics; the caller divides by a count

MAX_LOG_RATIO = 20  # in the KL, or one unlikely token could overflow


def advantages(rewards: Float[np.ndarray, " group"]) -> Float[np.ndarray, " group"]:
    """The rewards of one group, standardised. If they are all equal, zeros."""
    if np.ptp(rewards) == 0:
        return np.zeros(len(rewards))
    return (rewards - rewards.mean()) / rewards.std()


def grpo(
    logprobs: Float[Array, "B T"],
    old_logprobs: Float[Array, "B T"],
    reference_logprobs: Float[Array, "B T"],
    mask: Bool[Array, "B T"],
    advantages: Float[Array, " B"],
    epsilon: float,
    beta: float,
) -> Sums:
    """GRPO's loss and metrics, summed over the tokens in `mask` (arXiv 2402.03300).

    The loss is `beta` times Schulman's k3 estimate of the KL, less PPO's clipped surrogate.
    """
    ratio = jnp.exp(logprobs - old_logprobs)
    clipped_ratio = jnp.clip(ratio, 1 - epsilon, 1 + epsilon)
    surrogate = jnp.minimum(ratio * advantages[:, None], clipped_ratio * advantages[:, None])
    log_ratio = jnp.minimum(reference_logprobs - logprobs, MAX_LOG_RATIO)
    kl = jnp.exp(log_ratio) - log_ratio - 1
    per_token = {
        "loss": beta * kl - surrogate,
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
