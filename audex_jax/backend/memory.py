"""How much memory a device has to spare."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from audex_jax.common.hosts import gathered, spans_hosts

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
HOST_SHARE = 0.5  # of what the weights leave; Python and other programs need the rest


def spare_bytes(device: Any) -> float:
    """What could still be allocated on a device."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    on_machine = psutil.virtual_memory().available + psutil.swap_memory().free
    usage = psutil.Process().memory_info()
    mapped_files = getattr(usage, "shared", 0)  # the system drops these when it needs the room
    in_container = container_limit() - (usage.rss - mapped_files)
    return min(on_machine, in_container)


def working_bytes(mesh: Mesh | None, weight_bytes: int) -> int:
    """What batches may take on each device, beside weights that are loaded already."""
    devices = list(mesh.local_devices) if mesh else jax.local_devices()[:1]
    if devices[0].memory_stats():
        spare = min(map(spare_bytes, devices))
    else:
        # From the machine's size rather than its load, so that a repeated run batches as it did.
        total = min(psutil.virtual_memory().total, container_limit())
        spare = HOST_SHARE * (total - weight_bytes) / len(devices)
    megabytes = np.int32(max(spare, 0) // 2**20)
    if spans_hosts(mesh):  # they must all choose the same shapes
        megabytes = gathered(megabytes).min()
    return int(megabytes) * 2**20


@cache
def container_limit() -> float:
    """The bytes that Docker, Kubernetes or Slurm allows this process, or infinity."""
    # psutil reports the whole machine's memory even inside a container, and knows no cgroups.
    limits = [math.inf]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """The files that may hold a limit: those of this process's cgroup and of each one above it."""
    lines = MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # version 2
                yield CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):  # version 1
                yield CGROUPS / "memory" / folder / "memory.limit_in_bytes"


def is_out_of_memory(error: Exception) -> bool:
    """Whether Python or XLA raised `error` for want of memory."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
