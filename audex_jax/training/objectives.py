"""The losses of post-training, as pure functions of log-probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Steps = Float[Array, "B T"]
Terms = dict[str, Float[Array, ""]]  # sums, which the caller divides by a count


def advantages(rewards: Float[np.ndarray, " group"]) -> Float[np.ndarray, " group"]:
    return (rewards - rewards.mean()) / rewards.std() if np.ptp(rewards) else np.zeros(len(rewards))


def grpo(
    logprobs: Steps,
    old: Steps,
    reference: Steps,
    mask: Bool[Array, "B T"],
    advantage: Float[Array, " B"],
    epsilon: float,
    beta: float,
) -> Terms:
    """PPO's clipped surrogate, and Schulman's k3 estimate of the KL (arXiv 2402.03300)."""
    ratio = jnp.exp(logprobs - old)
    clipped = jnp.clip(ratio, 1 - epsilon, 1 + epsilon)
    surrogate = jnp.minimum(ratio * advantage[:, None], clipped * advantage[:, None])
    gap = jnp.minimum(reference - logprobs, 20)  # or one unlikely token could overflow
    kl = jnp.exp(gap) - gap - 1
    terms = {"loss": beta * kl - surrogate, "kl": kl, "ratio": ratio, "clipped": ratio != clipped}
    return {name: jnp.sum(term, where=mask, dtype=jnp.float32) for name, term in terms.items()}


def dpo(
    logprobs: Float[Array, "pairs 2"],
    reference: Float[Array, "pairs 2"],
    mask: Bool[Array, " pairs"],
    beta: float,
) -> Terms:
    """Of whole takes, the preferred one first (arXiv 2305.18290)."""
    preferred, rejected = beta * (logprobs - reference).T
    margin = preferred - rejected
    terms = {"loss": -jax.nn.log_sigmoid(margin), "margin": margin, "accuracy": margin > 0}
    return {name: jnp.sum(term, where=mask, dtype=jnp.float32) for name, term in terms.items()}
