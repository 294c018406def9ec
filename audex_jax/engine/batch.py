"""The slots that share a decode step."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.common.sizes import padded, round_up
from audex_jax.engine import programs
from audex_jax.engine.jobs import Job
from audex_jax.engine.resizing import Size, resize_leaves, sizes_between
from audex_jax.engine.runtime import Runtime, prefill_config
from sampling import step
from sampling.settings import Stop
from sampling.step import Block, ModelCache, SamplingState


class RunningBatch:
    """`launch` queues a block of steps and `collect` fetches it. Slots change only in between."""

    def __init__(self, runtime: Runtime, first: Job, most_slots: int) -> None:
        self.config, self.most_slots = first.config, most_slots
        self.size, self.is_oversized, self.steps_oversized = Size(0, 0), False, 0
        self._runtime, self._cache_config = runtime, prefill_config(first.config)
        self._replicated = self.config.mesh and NamedSharding(self.config.mesh, PartitionSpec())
        self._idle = jax.tree.map(np.zeros_like, first.sampling)
        self._jobs: list[Job | None] = []
        self._cache: Any = None
        # It is edited on the host, so that any number of new jobs cost one transfer.
        self._sampling: Any = None
        self._in_flight: tuple[Block, int] | None = None  # and the steps that it was asked for

    @property
    def running(self) -> list[Job]:
        """The jobs that have not finished."""
        return [job for job in self._jobs if job and not job.is_done]

    @property
    def is_in_flight(self) -> bool:
        return self._in_flight is not None

    @property
    def has_dropped_job(self) -> bool:
        """Whether the slot of an aborted or failed job is still running on the device."""
        return any(job and job.is_dropped for job in self._jobs)

    def resize(self, size: Size) -> None:
        """Keep the running jobs in a batch of another size. If that fails, it stays as it was."""
        if self.running:
            self._vacate_slots_from(size.slots)
            self._resize_cache(size)
            self._jobs = [*self._jobs, *[None] * size.slots][: size.slots]
            self._sampling = jax.tree.map(
                lambda leaf: padded(leaf[: size.slots], size.slots), self._host_sampling()
            )
        else:
            self.clear()  # frees the old state first
            self._cache = jax.block_until_ready(step.empty_cache(self._cache_config, *size))
            self._jobs = [None] * size.slots
            self._sampling = jax.tree.map(lambda leaf: leaf.repeat(size.slots, axis=0), self._idle)
        self._no_stop = jax.device_put(np.zeros(size.slots, np.int32), self._replicated)
        self.size, self.steps_oversized = size, 0

    def clear(self) -> None:
        """Drop every slot, with its state."""
        self._cache, self._jobs, self._in_flight, self.size = None, [], None, Size(0, 0)

    def insert(self, job: Job, cache: ModelCache) -> None:
        slot = next(slot for slot, other in enumerate(self._jobs) if not other or other.is_done)
        self._cache, _ = programs.insert(
            self._cache_config, (self._cache, None), (cache, None), np.int32(slot)
        )
        leaves = jax.tree.leaves(self._host_sampling())
        for leaf, values in zip(leaves, jax.tree.leaves(job.sampling), strict=True):
            leaf[slot] = values[0]
        self._jobs[slot] = job

    def take_out(self, job: Job) -> ModelCache:
        """Free a job's slot, and return its cache. Inserted again, it goes on where it was."""
        slot = self._jobs.index(job)
        cache, _ = step.extract(self._cache_config, (self._cache, None), np.int32(slot))
        job.sampling = jax.tree.map(lambda leaf: leaf[[slot]], self._host_sampling())
        self._host_sampling().running[slot] = False
        self._jobs[slot] = None
        return cache

    def swap_out(self, job: Job) -> None:
        """Move a job's cache to the host's memory, where it stands in for the job's prefill."""
        cache = jax.tree.map(on_host, self.take_out(job))
        job.head_start = (cache, len(job.prompt) - 1)

    def launch(self, steps: int) -> None:
        for slot, job in enumerate(self._jobs):
            if job and job.is_dropped:  # or it would go on reading experts up to its limit
                self._host_sampling().running[slot] = False
                self._jobs[slot] = None
        if self._is_sampling_on_host:
            self._sampling = jax.device_put(self._sampling, self._replicated)
        self._in_flight = self._queue(steps, self._longest, self._no_stop)

    def collect(self, steps_ahead: int = 0) -> None:
        """With `steps_ahead` the next block is queued first, so that the device does not wait."""
        assert self._in_flight
        (block, count), self._in_flight = self._in_flight, None
        longest = self._longest + round_up(count, self.config.burst)
        if steps_ahead and longest + self.config.burst - 1 <= self.size.capacity:
            self._in_flight = self._queue(steps_ahead, longest, block.stop)
        block = jax.device_get(block)
        if block.stop.any():  # so the queued block takes no step
            self._in_flight = None
        if self.is_oversized:
            self.steps_oversized += int(block.steps)
        else:
            self.steps_oversized = 0
        self._hand_out(block)

    def _hand_out(self, block: Block) -> None:
        """Give each running job the rows that its slot sampled."""
        leaves, structure = jax.tree.flatten(block.rows)
        outcomes = zip(self._jobs, block.taken.tolist(), block.stop.tolist(), strict=True)
        for slot, (job, taken, stop) in enumerate(outcomes):
            if job and not job.is_done:
                rows = [leaf[:taken, slot] for leaf in leaves]
                job.blocks.append(jax.tree.unflatten(structure, rows))
                job.log_probabilities += block.log_probabilities[:taken, slot].tolist()
                job.steps += taken
                job.stop = Stop(stop)

    @property
    def _longest(self) -> int:
        return max((job.length for job in self.running), default=0)

    @property
    def _is_sampling_on_host(self) -> bool:
        return isinstance(self._sampling.step, np.ndarray)

    def _host_sampling(self) -> Any:
        """The slots' `SamplingState`, as numpy arrays that may be edited until the next launch."""
        if not self._is_sampling_on_host:
            fetched: SamplingState = jax.device_get(self._sampling)
            self._sampling = jax.tree.map(np.array, fetched)
        return self._sampling

    def _vacate_slots_from(self, first: int) -> None:
        for job in self._jobs[first:]:
            if job and not job.is_done:
                self.insert(job, self.take_out(job))

    def _resize_cache(self, size: Size) -> None:
        leaves, structure = jax.tree.flatten(self._cache)
        self._cache = None  # so that the list alone keeps each leaf alive
        try:
            for next_size in sizes_between(self.size, size):
                resize_leaves(self._cache_config, leaves, next_size)
        except Exception:
            resize_leaves(self._cache_config, leaves, self.size)
            raise
        finally:
            self._cache = jax.tree.unflatten(structure, leaves)

    def _queue(self, steps: int, longest: int, earlier_stop: Any) -> tuple[Block, int]:
        burst, params = self.config.burst, self._runtime.params
        steps = min(steps, (self.size.capacity - longest + 1) // burst * burst)
        (self._cache, self._sampling), block = programs.decode_block(
            self.config, params, (self._cache, self._sampling), np.int32(steps), earlier_stop
        )
        return block, steps
