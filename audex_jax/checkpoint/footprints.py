"""How much memory a model takes, from its shapes alone, and whether it is there."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from audex_jax.backend.devices import LARGE_SHARE, SHARE_VARIABLE, USUAL_SHARE
from audex_jax.checkpoint.network import Network, Weights
from audex_jax.checkpoint.storage import Storage
from audex_jax.common.errors import InputError
from audex_jax.common.hosts import gathered, spans_hosts
from modeling.axes import MESH_AXES

WORKING_SHARE = 0.03  # of the weights' size, for caches and activations


class Footprint(NamedTuple):
    """Bytes of weights."""

    device: int  # on each device
    host: int  # of each device's experts that stay in host memory


def footprint(network: Network, storage: Storage, weights: Weights | None = None) -> Footprint:
    sizes = [0, 0]
    for path, form in network.forms(storage, weights).items():
        for leaf in jax.tree.leaves(form):
            sharding = storage.mesh and network.sharding(path, leaf.shape, storage)
            shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
            sizes[storage.is_on_host(path)] += math.prod(shape) * leaf.dtype.itemsize
    return Footprint(*sizes)


def spare_bytes(device: Any) -> float:
    """What could still be allocated on a device, or infinity if that is not known."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return _spare_host_bytes()


def batch_budget(mesh: Mesh | None = None) -> int:
    """How much memory the states of a batch may take. Hosts that share a model must agree."""
    budget = _own_budget()
    return int(gathered(np.int32(budget >> 20)).min()) << 20 if spans_hosts(mesh) else budget


def _own_budget() -> int:
    device = jax.local_devices()[0]
    spare = spare_bytes(device)
    if device.platform != "cpu" and spare < math.inf:
        return int(spare)
    # From the machine's size rather than its load, so that a repeated run batches as it did.
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
    except (AttributeError, ValueError, OSError):
        return 2**31


def check_fit(
    name: str, storage: Storage, size_of: Callable[[Storage], Footprint], device: Any
) -> None:
    """Refuse a model that is larger than `device`'s memory, and say what would fit."""
    spare, is_cpu = spare_bytes(device), device.platform == "cpu"

    def needed(storage: Storage) -> float:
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


def _alternatives(storage: Storage, is_cpu: bool) -> Iterator[tuple[str, Storage]]:
    yield "dtype bfloat16", replace(storage, dtype="bfloat16")
    for option in ("int8", "int4"):
        yield f"quantize {option}", replace(storage, quantize=option)
    if not is_cpu:
        for count in (2, 4, 8):
            yield f"mesh model={count}", replace(storage, mesh=AbstractMesh((1, count), MESH_AXES))
        yield "device_expert_layers 0", replace(storage, expert_layers=0)


def _spare_host_bytes() -> float:
    kilobytes = sum(_figure_in("/proc/meminfo", key) for key in ("MemAvailable:", "SwapFree:"))
    container_limit = _figure_in("/sys/fs/cgroup/memory.max")
    return min(1024 * kilobytes, container_limit)


def _figure_in(file: str, key: str = "") -> float:
    try:
        line = next(line for line in Path(file).read_text().splitlines() if line.startswith(key))
        return float(line.removeprefix(key).split()[0])
    except (OSError, ValueError, StopIteration):
        return math.inf
