"""What the machine can do, and keeping measurements apart from each other."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
STREAM_BYTES = 2**30


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def apart(measure: Callable[..., T], *arguments: Any) -> T:
    """Run in a new process, which has its own peak of memory and leaves no thread spinning."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def peak_bytes() -> int:
    """The most that the accelerator has held or, without one, this process."""
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def bandwidth() -> tuple[str, float]:
    """The device, and the most bytes a second that it reads from its memory."""
    import jax

    device = jax.local_devices()[0]
    read: Callable[[], Any]
    if device.platform == "cpu":
        parts = np.array_split(np.ones(STREAM_BYTES // 4, np.int32), cores())
        pool, name = ThreadPoolExecutor(cores()), f"{cores()} CPU cores"
        read = lambda: list(pool.map(np.max, parts))  # noqa: E731
    else:
        values, name = jax.numpy.ones(STREAM_BYTES // 4), device.device_kind
        read = lambda: values.max().block_until_ready()  # noqa: E731
    times = []
    for _ in range(10):
        start = time.perf_counter()
        read()
        times.append(time.perf_counter() - start)
    return name, STREAM_BYTES / min(times)
