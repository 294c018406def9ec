"""One table from logical axes to a (`data`, `model`) mesh."""

import math
from collections.abc import Mapping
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
    """The sharding of an array with these logical axes.

    `units` says how many indivisible parts, such as heads, an axis has. An axis that the mesh does
    not divide evenly is replicated.
    """
    rules = FSDP_RULES if fsdp else RULES

    def mesh_axis(axis: str | None, length: int) -> str | None:
        if axis not in rules:
            return None
        parts = math.gcd(units.get(axis, 0), length)  # the length, for an axis with no units
        is_divisible = parts % mesh.shape[rules[axis]] == 0
        return rules[axis] if is_divisible else None

    return NamedSharding(mesh, PartitionSpec(*map(mesh_axis, axes, shape)))


def path_of(keys: tuple[Any, ...]) -> str:
    """The path of a leaf's parameter, followed by `down` or `up` if it is a LoRA factor."""
    names = []
    for key in keys:
        if hasattr(key, "key"):  # a level of the nested dicts
            names.append(key.key)
        elif key.name in ("down", "up"):
            names.append(key.name)
    return "/".join(names)


def factor_axes(axes: Axes, factor: str) -> Axes:
    """The logical axes of the LoRA factor `down` or `up`, for a matrix with `axes`."""
    *stack, outputs, inputs = axes
    return (*stack, None, inputs) if factor == "down" else (*stack, outputs, None)
