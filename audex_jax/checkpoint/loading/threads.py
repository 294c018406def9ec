"""Working on a model's parameters in several threads, with a bound on the bytes in flight."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import psutil

Key = TypeVar("Key")
Result = TypeVar("Result")

THREADS = 8  # they mostly wait for a disk or a device, so they may outnumber the cores
MIN_THREADED_BYTES = 2**26
# The bytes in flight stay within both of these.
WORK_SHARE = 1 / 8  # of all the work
MEMORY_SHARE = 1 / 4  # of the free memory


def map_in_threads(
    function: Callable[[Key], Result], sizes: Mapping[Key, int]
) -> Iterator[tuple[Key, Result]]:
    """Yield each key of `sizes` with `function(key)`, the largest first.

    A size is the bytes that a call holds until its result is taken. One that is above the limit
    runs alone. The largest go first so that their temporary copies never add to a full memory.
    """
    keys = sorted(sizes, key=lambda key: -sizes[key])
    total = sum(sizes.values())
    if total < MIN_THREADED_BYTES:
        for key in keys:
            yield key, function(key)
        return

    limit = min(total * WORK_SHARE, psutil.virtual_memory().available * MEMORY_SHARE)
    default_device = jax.config.values["jax_default_device"]

    def call(key: Key) -> Result:
        with jax.default_device(default_device):  # the setting is per thread
            return function(key)

    started: deque[tuple[Key, Future[Result]]] = deque()
    bytes_in_flight = 0
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="audex-jax-weights")
    try:
        for key in keys:
            while started and bytes_in_flight + sizes[key] > limit:
                oldest_key = started[0][0]
                bytes_in_flight -= sizes[oldest_key]
                yield _pop_oldest_result(started)
            started.append((key, pool.submit(call, key)))
            bytes_in_flight += sizes[key]
        while started:
            yield _pop_oldest_result(started)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _pop_oldest_result(started: deque[tuple[Key, Future[Result]]]) -> tuple[Key, Result]:
    key, future = started.popleft()
    return key, future.result()
