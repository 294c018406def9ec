"""A mixture of experts that runs only the experts that were chosen."""

from collections.abc import Callable
from functools import reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from modeling.axes import RULES
from modeling.config import MoEConfig
from modeling.layers.mlp import MLP, hidden_units
from modeling.products import Matrix, product
from modeling.weights import MATRIX, Axes, fan_in_normal, parameter

MIN_TILE_ROWS, MAX_TILE_ROWS = 8, 128
RunTiles = Callable[[Float[Array, "tiles rows D"], Int[Array, " tiles"]], Array]


def choose_experts(
    scores: Float[Array, "N E"], bias: Float[Array, " E"] | float, config: MoEConfig
) -> tuple[Int[Array, "N K"], Float[Array, "N K"]]:
    """The chosen experts and their shares. The bias sways the choice, never the shares."""
    merit = jax.lax.stop_gradient(scores + bias)
    if config.chosen_groups < config.groups:
        grouped = merit.reshape(len(merit), config.groups, -1)
        best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), config.chosen_groups)[1]
        open_groups = (best[..., None] == jnp.arange(config.groups)).any(axis=1)
        merit = jnp.where(open_groups[..., None], grouped, 0).reshape(merit.shape)
    chosen = jax.lax.top_k(merit, config.chosen)[1]
    shares = jnp.take_along_axis(scores, chosen, axis=-1)
    if config.normalise:
        shares /= shares.sum(-1, keepdims=True) + 1e-20
    return chosen, shares * config.scale


def dispatch(
    run_tiles: RunTiles, x: Float[Array, "N D"], chosen: Int[Array, "N K"], experts: int
) -> Float[Array, "N K D"]:
    """Run each token through its experts, in tiles of rows that each have one expert."""
    wanted = chosen.reshape(-1)
    pairs = len(wanted)
    token = jnp.arange(pairs) // chosen.shape[1]
    if pairs <= experts:  # a decode step: hardly any tokens share an expert
        return run_tiles(x[token, None], wanted).reshape(*chosen.shape, -1)

    rows = min(max(pairs // (2 * experts), MIN_TILE_ROWS), MAX_TILE_ROWS)
    tile_count = (pairs + experts * (rows - 1)) // rows  # enough for the worst routing
    arrivals = jnp.cumsum(wanted[:, None] == jnp.arange(experts), axis=0)
    tiles_each = -(-arrivals[-1] // rows)
    ends = jnp.cumsum(tiles_each)
    seat = (ends - tiles_each)[wanted] * rows + arrivals[jnp.arange(pairs), wanted] - 1
    seated = jnp.zeros(tile_count * rows, int).at[seat].set(token, unique_indices=True)
    owners = jnp.sum(jnp.arange(tile_count)[:, None] >= ends[:-1], axis=1)
    out = run_tiles(x[seated].reshape(tile_count, rows, -1), owners)
    return out.reshape(tile_count * rows, -1)[seat].reshape(*chosen.shape, -1)


def run_experts(
    config: MoEConfig,
    stacks: dict[str, Matrix],
    x: Float[Array, "N D"],
    chosen: Int[Array, "N K"],
    shares: Float[Array, "N K"],
    first: Int[Array, ""] | int = 0,
) -> Float[Array, "N D"]:
    """What the experts in `stacks`, which begin with number `first`, add to each token."""
    held = stacks["down"].shape[0]

    def run_tiles(tiles: Float[Array, "tiles rows D"], owners: Int[Array, " tiles"]) -> Array:
        owners = jnp.clip(owners - first, 0, held - 1)
        units = hidden_units(config.expert, lambda name: product(tiles, stacks[name], owners))
        return product(units, stacks["down"], owners)

    if held < config.experts:
        shares = jnp.where((chosen >= first) & (chosen < first + held), shares, 0)
    outputs = dispatch(run_tiles, x, chosen, config.experts) * shares[..., None]
    return reduce(jnp.add, jnp.unstack(outputs, axis=1))  # these adds fuse; a reduction does not


def run_sharded_experts(config: MoEConfig, stacks: dict[str, Matrix], *routed: Array) -> Array:
    """Each device runs the experts that it holds. Left alone, XLA would move the chosen weights."""
    mesh = jax.typeof(jax.tree.leaves(stacks)[0]).sharding.mesh
    across, along = RULES["experts"], RULES["slots"]
    if mesh.shape.get(across, 1) == 1 or config.experts % mesh.shape[across]:
        return run_experts(config, stacks, *routed)

    def run_own(stacks: dict[str, Matrix], x: Array, chosen: Array, shares: Array) -> Array:
        first = jax.lax.axis_index(across) * stacks["down"].shape[0]
        return jax.lax.psum(run_experts(config, stacks, x, chosen, shares, first), across)

    tokens = PartitionSpec(None if len(routed[0]) % mesh.shape[along] else along)
    specs = (PartitionSpec(across), *[tokens] * len(routed))
    run = jax.shard_map(run_own, mesh=mesh, in_specs=specs, out_specs=tokens, check_vma=False)
    return run(stacks, *routed)


class ExpertStack(nn.Module):
    """One matrix for each expert."""

    shape: tuple[int, int, int]
    axes: Axes

    @nn.compact
    def __call__(self) -> Matrix:
        init = nn.initializers.normal((2 * self.shape[-1]) ** -0.5)
        return parameter(self, MATRIX, self.shape, ("experts", *self.axes), init)


class MoE(nn.Module):
    config: MoEConfig

    @nn.compact
    def __call__(self, inputs: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        config = self.config
        experts, width, hidden = config.experts, inputs.shape[-1], config.expert.width
        x = inputs.reshape(-1, width)

        router = parameter(self, "router", (experts, width), (None, "embed"), fan_in_normal)
        if config.scoring == "sigmoid":
            bias = parameter(self, "router_bias", (experts,), (None,), nn.initializers.zeros)
            chosen, shares = choose_experts(jax.nn.sigmoid(product(x, router)), bias, config)
        else:
            chosen, shares = choose_experts(jax.nn.softmax(product(x, router)), 0.0, config)
        routing = jnp.sum(jax.nn.one_hot(chosen, experts) * shares[..., None], axis=1)
        self.sow("intermediates", "routing", routing.reshape(*inputs.shape[:2], experts))

        stacks = {
            name: ExpertStack((experts, hidden, width), ("expert_mlp", "embed"), name=name)()
            for name in (("gate", "up") if config.expert.gated else ("up",))
        }
        down = ExpertStack((experts, width, hidden), ("embed", "expert_mlp"), name="down")
        stacks["down"] = down()
        y = run_sharded_experts(config, stacks, x, chosen, shares)
        if config.shared:
            shared = MLP(config.shared, name="shared")(x)
            if config.shared_gate:
                gate = parameter(self, "shared_gate", (1, width), (None, "embed"), fan_in_normal)
                shared *= jax.nn.sigmoid(product(x, gate))
            y += shared
        return y.reshape(inputs.shape)
