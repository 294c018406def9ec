"""How much memory a model takes, from its shapes alone, and whether it is there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from audex_jax.backend.devices import LARGE_SHARE, SHARE_VARIABLE, USUAL_SHARE
from audex_jax.backend.memory import spare_bytes
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network, Weights
from audex_jax.common.errors import InputError
from modeling.axes import MESH_AXES

WORKING_SHARE = 0.03  # of the weights' size, for caches and activations


class Footprint(NamedTuple):
    """Bytes of weights."""

    device: int  # on each device
    host: int  # of each device's experts that stay in host memory


def footprint(network: Network, storage: WeightForm, weights: Weights | None = None) -> Footprint:
    sizes = [0, 0]
    for path, form in network.forms(storage, weights).items():
        for leaf in jax.tree.leaves(form):
            sharding = storage.mesh and network.sharding(path, leaf.shape, storage)
            shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
            sizes[storage.is_on_host(path)] += math.prod(shape) * leaf.dtype.itemsize
    return Footprint(*sizes)


def check_fit(
    name: str, storage: WeightForm, size_of: Callable[[WeightForm], Footprint], device: Any
) -> None:
    """Refuse a model that is larger than `device`'s memory, and say what would fit."""
    spare, is_cpu = spare_bytes(device), device.platform == "cpu"

    def needed(storage: WeightForm) -> float:
        own, on_host = size_of(storage)
        if is_cpu:  # its devices and its host all share one memory
            own = (own + on_host) * min(
                storage.mesh.size if storage.mesh else 1, jax.local_device_count()
            )
        return own * (1 + WORKING_SHARE)

    if (size := needed(storage)) <= spare:
        return
    ways = [
        f"{way} ({smaller / 1e9:.3g} GB)"
        for way, other in _alternatives(storage, is_cpu)
        if (smaller := needed(other)) <= spare
    ]
    if not is_cpu and size <= spare * LARGE_SHARE / USUAL_SHARE:
        ways.insert(0, f"{SHARE_VARIABLE}={LARGE_SHARE}, if it is lower now, set before JAX starts")
    raise InputError(
        f"{name} needs {size / 1e9:.3g} GB on {device}, which has {spare / 1e9:.3g} GB to spare; "
        + (f"it would fit with {' or '.join(ways)}" if ways else "no form of it fits there")
    )


def _alternatives(storage: WeightForm, is_cpu: bool) -> Iterator[tuple[str, WeightForm]]:
    yield "dtype bfloat16", replace(storage, dtype="bfloat16")
    for option in ("int8", "int4"):
        yield f"quantize {option}", replace(storage, quantize=option)
    if not is_cpu:
        for count in (2, 4, 8):
            yield f"mesh model={count}", replace(storage, mesh=AbstractMesh((1, count), MESH_AXES))
        yield "device_expert_layers 0", replace(storage, expert_layers=0)
