"""Applying the table of `modeling.axes` to state."""

import jax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from modeling.axes import sharding_for
from modeling.backbone import BackboneState
from modeling.config import AttentionConfig, BackboneConfig, RecurrentConfig
from modeling.ops.attention import KVCache
from modeling.ops.recurrences import RecurrentState


def whole_units(config: BackboneConfig) -> dict[str, int]:
    """How many indivisible parts an axis has, where that is fewer than its length."""
    units: dict[str, int] = {}
    for layer in config.layers:
        if isinstance(layer.mixer, AttentionConfig):
            units |= {"heads": layer.mixer.heads, "kv_heads": layer.mixer.kv_heads}
        elif isinstance(layer.mixer, RecurrentConfig):
            units["groups"] = layer.mixer.groups
    return units


def state_shardings(state: PyTree, config: BackboneConfig, mesh: Mesh) -> PyTree:
    """Each backbone state is sharded like its weights, and the rest is replicated."""
    units = whole_units(config)

    def place(leaf: jax.Array, *axes: str | None) -> NamedSharding:
        return sharding_for(mesh, axes, leaf.shape, units)

    def place_node(node: PyTree) -> PyTree:
        if isinstance(node, KVCache):
            return jax.tree.map(lambda leaf: place(leaf, "slots", "kv_heads"), node)
        if isinstance(node, RecurrentState):
            conv = place(node.conv, "slots", None, "groups")
            return node.replace(conv=conv, ssm=place(node.ssm, "slots", "groups"))
        return place(node)

    def place_part(part: PyTree) -> PyTree:
        if not isinstance(part, BackboneState):
            return place(part)
        return jax.tree.map(
            place_node, part, is_leaf=lambda n: isinstance(n, KVCache | RecurrentState)
        )

    return jax.tree.map(place_part, state, is_leaf=lambda part: isinstance(part, BackboneState))


def place_state(state: PyTree, config: BackboneConfig, mesh: Mesh | None) -> PyTree:
    """For use inside `jit`."""
    if mesh is None:
        return state
    return jax.lax.with_sharding_constraint(state, state_shardings(state, config, mesh))
