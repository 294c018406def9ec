"""One table from logical axes to a (`data`, `model`) mesh."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]

MESH_AXES = ("data", "model")
# An axis that is not listed is replicated.
RULES = {
    "slots": "data",
    "heads": "model",
    "kv_heads": "model",
    "groups": "model",
    "mlp": "model",
    "experts": "model",
    "vocab": "model",
}
# Training divides weights, gradients and the optimiser's state over `data` as well (FSDP).
FSDP_RULES = RULES | {"embed": "data"}
# Ming's solver runs these tens of times in a step, on few rows, so exchanges would cost the most.
WHOLE_ON_EACH_DEVICE = ("dit/", "aggregator/", "time/")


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
