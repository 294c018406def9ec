"""What the machine can do, and keeping measurements apart from each other."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from audex_jax.backend.hardware import usable_cores

T = TypeVar("T")
READ_BYTES = 2**30
READS = 10


def run_in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a process that has its own peak of memory and leaves no thread behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_call(work: Callable[[], Any]) -> float:
    """The seconds that `work` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bytes() -> int:
    """The most memory that the accelerator has held or, without one, this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB


def measure_bandwidth() -> tuple[str, float]:
    """The device's name, and the most bytes a second that it reads from its memory."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        values = jnp.ones(READ_BYTES // 4)
        return device.device_kind, _best_rate(lambda: values.max().block_until_ready())
    cores = usable_cores()
    parts = np.array_split(np.ones(READ_BYTES // 4, np.int32), cores)
    with ThreadPoolExecutor(cores) as pool:
        return f"{cores} CPU cores", _best_rate(lambda: list(pool.map(np.max, parts)))


def _best_rate(read: Callable[[], Any]) -> float:
    return READ_BYTES / min(time_call(read) for _ in range(READS))
