"""Applying the table of `modeling.axes` to weights and to state."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from modeling.axes import FSDP_RULES, RULES
from modeling.backbone import BackboneState
from modeling.config import AttentionConfig, BackboneConfig, RecurrentConfig
from modeling.ops.attention import KVCache
from modeling.ops.recurrences import RecurrentState
from modeling.weights import Axes


def whole_units(config: BackboneConfig) -> dict[str, int]:
    """How many indivisible parts an axis has, where that is fewer than its length."""
    units: dict[str, int] = {}
    for layer in config.layers:
        if isinstance(layer.mixer, AttentionConfig):
            units |= {"heads": layer.mixer.heads, "kv_heads": layer.mixer.kv_heads}
        elif isinstance(layer.mixer, RecurrentConfig):
            units["groups"] = layer.mixer.groups
    return units


def sharding_for(
    mesh: Mesh | AbstractMesh,
    axes: Axes,
    shape: tuple[int, ...],
    units: Mapping[str, int],
    fsdp: bool = False,
) -> NamedSharding:
    """What the mesh does not divide is replicated."""
    rules = FSDP_RULES if fsdp else RULES

    def mesh_axis(axis: str | None, length: int) -> str | None:
        if axis not in rules or math.gcd(units.get(axis, 0), length) % mesh.shape[rules[axis]]:
            return None
        return rules[axis]

    return NamedSharding(mesh, PartitionSpec(*map(mesh_axis, axes, shape)))


def path_of(keys: tuple[Any, ...]) -> str:
    """A leaf's parameter, followed by `down` or `up` if it is a factor of its LoRA."""
    names = (getattr(key, "key", None) or key.name for key in keys)
    own = (hasattr(key, "key") or key.name in ("down", "up") for key in keys)
    return "/".join(compress(names, own))


def factor_axes(axes: Axes, factor: str) -> Axes:
    *stack, outputs, inputs = axes
    return (*stack, None, inputs) if factor == "down" else (*stack, outputs, None)


def place_state(state: PyTree, config: BackboneConfig, slots: int, mesh: Mesh | None) -> PyTree:
    """Inside `jit`: shard each backbone state like its weights, and replicate the rest."""
    if mesh is None:
        return state
    units = whole_units(config) | {"slots": slots}

    def place(leaf: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(leaf, sharding_for(mesh, axes, leaf.shape, units))

    def place_node(node: PyTree) -> PyTree:
        if isinstance(node, KVCache):
            return jax.tree.map(lambda leaf: place(leaf, "slots", "kv_heads"), node)
        if isinstance(node, RecurrentState):
            conv = place(node.conv, "slots", None, "groups")
            return RecurrentState(conv, place(node.ssm, "slots", "groups"))
        return place(node)

    def place_part(part: PyTree) -> PyTree:
        if not isinstance(part, BackboneState):
            return place(part)
        return jax.tree.map(
            place_node, part, is_leaf=lambda n: isinstance(n, KVCache | RecurrentState)
        )

    return jax.tree.map(place_part, state, is_leaf=lambda part: isinstance(part, BackboneState))
