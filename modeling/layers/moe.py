"""A mixture of experts that runs only the experts that were chosen."""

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
    """Each device runs the experts that it holds. Left alone, XLA would move the chosen weights."""

    def run_own(experts: Experts, x: Array, top_k_ids: Array, weights: Array) -> Array:
        first = jax.lax.axis_index(MODEL) * experts.count if experts.count < config.experts else 0
        return run_experts(x, experts, top_k_ids - first, weights, config=config)

    mesh = mesh_of(experts)
    if not mesh or config.experts % mesh.shape[MODEL]:
        return run_own(experts, x, *routing)
    tokens = PartitionSpec(None if len(x) % mesh.shape[DATA] else DATA)
    specs = (PartitionSpec(MODEL), tokens, tokens, tokens)
    run = shard_map(
        lambda *own: jax.lax.psum(run_own(*own), MODEL), mesh=mesh, in_specs=specs, out_specs=tokens
    )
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
    config: MoEConfig

    @nn.compact
    def __call__(
        self,
        inputs: Float[Array, "B T D"],
        norm: Norm | None = None,
        residual: Float[Array, "B T D"] | None = None,
        n_valid: Int[Array, " B"] | None = None,
    ) -> Float[Array, "B T D"]:
        """Tokens past `n_valid`, such as those of a finished slot, read no routed expert."""
        config, inputs = self.config, jnp.asarray(inputs)
        count, width, hidden = config.experts, inputs.shape[-1], config.expert.intermediate_size
        routers = [parameter(self, "router", (count, width), (None, "embed"), fan_in_normal)]
        bias = None
        if config.scoring == "sigmoid":
            bias = parameter(self, "router_bias", (count,), (None,), nn.initializers.zeros)
        inner = [
            ExpertStack((count, hidden, width), ("expert_mlp", "embed"), name=name)()
            for name in inner_names(config.expert)
        ]
        down = ExpertStack((count, width, hidden), ("embed", "expert_mlp"), name="down")()
        shared = config.shared and MLP(config.shared, name="shared").weights(width)
        if shared and config.shared_gate:
            routers.append(
                parameter(self, "shared_gate", (1, width), (None, "embed"), fan_in_normal)
            )

        dtype = input_dtype(*inner, *(layer.weight for layer in (shared[0] if shared else ())))
        x, (logits, *gates) = router_logits(inputs.reshape(-1, width), routers, norm, dtype=dtype)
        top_k_ids, weights = choose_experts(logits, bias, config=config)
        if self.is_mutable_collection("intermediates"):
            routing = jnp.sum(jax.nn.one_hot(top_k_ids, count) * weights[..., None], axis=1)
            self.sow("intermediates", "routing", routing.reshape(*inputs.shape[:2], count))
        if n_valid is not None:
            is_valid = length_mask(n_valid, inputs.shape[1]).reshape(-1, 1)
            top_k_ids = jnp.where(is_valid, top_k_ids, NO_EXPERT)

        y = run_sharded_experts(config, Experts(inner, down), x, top_k_ids, weights)
        if shared and config.shared:
            always = mlp(x, *shared, None, None, activation=config.shared.activation)
            y += always * jax.nn.sigmoid(gates[0]) if gates else always
        return y.reshape(inputs.shape) if residual is None else residual + y.reshape(inputs.shape)
