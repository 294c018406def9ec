"""The router of a mixture of experts."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling.config import MoEConfig
from modeling.ops.dispatch import operation
from modeling.ops.linear import Norm, normed
from modeling.ops.matmul import matmul


@operation
def router_logits(
    x: Float[Array, "N D"], routers: Sequence[Float[Array, "_ D"]], norm: Norm | None, *, dtype: str
) -> tuple[Float[Array, "N D"], list[Float[Array, "N _"]]]:
    """The experts' input in `dtype`, and its products with `routers`, which stay in float32."""
    x = normed(x, norm)
    return x.astype(dtype), [matmul(x, router) for router in routers]


@operation
def choose_experts(
    logits: Float[Array, "N E"], bias: Float[Array, " E"] | None, *, config: MoEConfig
) -> tuple[Int[Array, "N K"], Float[Array, "N K"]]:
    """The top-k ids and their routing weights. The bias affects the choice, never the weights."""
    scores = jax.nn.sigmoid(logits) if config.scoring == "sigmoid" else jax.nn.softmax(logits)
    choice_scores = jax.lax.stop_gradient(scores if bias is None else scores + bias)
    if config.chosen_groups < config.groups:
        choice_scores = _keep_best_groups(choice_scores, config)
    _, top_k_ids = jax.lax.top_k(choice_scores, config.chosen)
    weights = jnp.take_along_axis(scores, top_k_ids, axis=-1)
    if config.normalise:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return top_k_ids, weights * config.scale


def _keep_best_groups(scores: Float[Array, "N E"], config: MoEConfig) -> Float[Array, "N E"]:
    """Zero the scores outside the best groups. A group is ranked by the sum of its top two."""
    grouped = scores.reshape(len(scores), config.groups, -1)
    top_two, _ = jax.lax.top_k(grouped, 2)
    _, best_groups = jax.lax.top_k(top_two.sum(-1), config.chosen_groups)
    is_chosen = (best_groups[..., None] == jnp.arange(config.groups)).any(axis=1)
    return jnp.where(is_chosen[..., None], grouped, 0).reshape(scores.shape)
