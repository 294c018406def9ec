"""A mixture of experts that runs only the experts that were chosen."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from modeling.axes import Axes
from modeling.config import MoEConfig
from modeling.layers.mlp import MLP, FeedForward, inner_names
from modeling.ops.experts import Experts, run_experts
from modeling.ops.linear import Norm, input_dtype, mlp
from modeling.ops.matmul import Matrix
from modeling.ops.routing import choose_experts, router_logits
from modeling.parallel import DATA, MODEL, mesh_of, shard_map
from modeling.sequences import length_mask
from modeling.weights import MATRIX, fan_in_normal, parameter

NO_EXPERT = -1


def run_sharded_experts(config: MoEConfig, experts: Experts, x: Array, *routing: Array) -> Array:
    """Run on each device the experts that it holds, and sum the results.

    `routing` is the top-k ids and their weights. Left alone, XLA would move the chosen weights.
    """

    def run_local(experts: Experts, x: Array, top_k_ids: Array, weights: Array) -> Array:
        is_shard = experts.count < config.experts
        first_id = jax.lax.axis_index(MODEL) * experts.count if is_shard else 0
        return run_experts(x, experts, top_k_ids - first_id, weights, config=config)

    def run_and_sum(*operands: Any) -> Array:
        return jax.lax.psum(run_local(*operands), MODEL)

    mesh = mesh_of(experts)
    if not mesh or config.experts % mesh.shape[MODEL]:
        return run_local(experts, x, *routing)
    token_spec = PartitionSpec(None if len(x) % mesh.shape[DATA] else DATA)
    in_specs = (PartitionSpec(MODEL), token_spec, token_spec, token_spec)
    run = shard_map(run_and_sum, mesh=mesh, in_specs=in_specs, out_specs=token_spec)
    return run(experts, x, *routing)


class ExpertStack(nn.Module):
    """One matrix for each expert."""

    shape: tuple[int, int, int]
    axes: Axes

    @nn.compact
    def __call__(self) -> Matrix:
        init = nn.initializers.normal((2 * self.shape[-1]) ** -0.5)
        return parameter(self, MATRIX, self.shape, ("experts", *self.axes), init)


class MoE(FeedForward):
    """A router, its experts, and optionally a shared expert that every token passes through."""

    config: MoEConfig

    @nn.compact
    def __call__(
        self,
        inputs: Float[Array, "B T D"],
        norm: Norm | None = None,
        residual: Float[Array, "B T D"] | None = None,
        n_valid: Int[Array, " B"] | None = None,
    ) -> Float[Array, "B T D"]:
        """Add up each token's experts.

        Tokens past `n_valid`, such as those of a finished slot, read no routed expert.
        """
        config = self.config
        inputs = jnp.asarray(inputs)
        width = inputs.shape[-1]
        count = config.experts
        hidden = config.expert.intermediate_size

        routers = [parameter(self, "router", (count, width), (None, "embed"), fan_in_normal)]
        bias = None
        if config.scoring == "sigmoid":
            bias = parameter(self, "router_bias", (count,), (None,), nn.initializers.zeros)
        inner = [
            ExpertStack((count, hidden, width), ("expert_mlp", "embed"), name=name)()
            for name in inner_names(config.expert)
        ]
        down = ExpertStack((count, width, hidden), ("embed", "expert_mlp"), name="down")()
        input_matrices = list(inner)
        if config.shared:
            shared_inner, shared_down = MLP(config.shared, name="shared").weights(width)
            input_matrices += [layer.weight for layer in shared_inner]
            if config.shared_gate:
                gate = parameter(self, "shared_gate", (1, width), (None, "embed"), fan_in_normal)
                routers.append(gate)

        dtype = input_dtype(*input_matrices)
        x, all_logits = router_logits(inputs.reshape(-1, width), routers, norm, dtype=dtype)
        top_k_ids, weights = choose_experts(all_logits[0], bias, config=config)
        if self.is_mutable_collection("intermediates"):
            routing = jnp.sum(jax.nn.one_hot(top_k_ids, count) * weights[..., None], axis=1)
            self.sow("intermediates", "routing", routing.reshape(*inputs.shape[:2], count))
        if n_valid is not None:
            is_valid = length_mask(n_valid, inputs.shape[1]).reshape(-1, 1)
            top_k_ids = jnp.where(is_valid, top_k_ids, NO_EXPERT)

        y = run_sharded_experts(config, Experts(inner, down), x, top_k_ids, weights)
        if config.shared:
            activation = config.shared.activation
            shared = mlp(x, shared_inner, shared_down, None, None, activation=activation)
            if config.shared_gate:
                shared *= jax.nn.sigmoid(all_logits[1])
            y += shared
        y = y.reshape(inputs.shape)
        return y if residual is None else residual + y
