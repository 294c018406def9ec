"""How much memory a device has to spare."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from audex_jax.common.hosts import gathered, spans_hosts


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
