"""Applying the table of `modeling.axes` to state."""

import jax
from jax.sharding import Mesh, NamedSharding, Sharding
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
    """The sharding of each leaf. A backbone's state follows its weights; the rest is replicated."""
    units = whole_units(config)

    def sharding_of(leaf: jax.Array, *axes: str | None) -> NamedSharding:
        return sharding_for(mesh, axes, leaf.shape, units)

    def layer_shardings(node: PyTree) -> PyTree:
        if isinstance(node, KVCache):
            return jax.tree.map(lambda leaf: sharding_of(leaf, "slots", "kv_heads"), node)
        if isinstance(node, RecurrentState):
            conv = sharding_of(node.conv, "slots", None, "groups")
            return node.replace(conv=conv, ssm=sharding_of(node.ssm, "slots", "groups"))
        return sharding_of(node)

    def part_shardings(part: PyTree) -> PyTree:
        if not isinstance(part, BackboneState):
            return sharding_of(part)
        return jax.tree.map(
            layer_shardings, part, is_leaf=lambda node: isinstance(node, KVCache | RecurrentState)
        )

    return jax.tree.map(part_shardings, state, is_leaf=lambda part: isinstance(part, BackboneState))


def place_state(state: PyTree, config: BackboneConfig, mesh: Mesh | None) -> PyTree:
    """Constrain `state` to its shardings, from inside `jit`."""
    if mesh is None:
        return state
    return jax.lax.with_sharding_constraint(state, state_shardings(state, config, mesh))


def with_shardings(tree: PyTree, shardings: PyTree) -> PyTree:
    """The shapes of a tree's leaves, each with its sharding."""

    def shape_with(leaf: jax.ShapeDtypeStruct, sharding: Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(shape_with, tree, shardings)
