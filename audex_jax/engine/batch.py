"""The slots that share a decode step."""

from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from audex_jax.common.sizes import round_up
from audex_jax.engine.jobs import Job
from audex_jax.engine.runtime import Runtime, prefill_config
from sampling import step
from sampling.settings import Stop
from sampling.step import Block, ModelCache, Slots


class Batch:
    """`launch` queues a block of steps and `collect` fetches it. Slots change only in between."""

    def __init__(self, runtime: Runtime, first: Job, most_slots: int) -> None:
        self.config, self.most_slots = first.config, most_slots
        self.capacity, self.is_oversized, self.steps_oversized = 0, False, 0
        self._runtime, self._cache_config = runtime, prefill_config(first.config)
        self._replicated = self.config.mesh and NamedSharding(self.config.mesh, PartitionSpec())
        self._idle = jax.tree.map(np.zeros_like, first.sampling)
        self._jobs: list[Job | None] = []
        self._state: Any = None
        self._in_flight: tuple[Block, int] | None = None  # and the steps that it was asked for

    @property
    def slots(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> list[Job]:
        """What the other slots go on sampling is never read."""
        return [job for job in self._jobs if job and not job.is_done]

    @property
    def is_in_flight(self) -> bool:
        return self._in_flight is not None

    def resize(self, slots: int, capacity: int) -> None:
        kept = [(job, self.take_out(job)) for job in self.running]
        self._state = None  # the old cache is freed before the new one is made
        idle = jax.tree.map(lambda leaf: np.repeat(leaf, slots, axis=0), self._idle)
        cache = step.empty_cache(self._cache_config, slots, capacity)
        self._state = (cache, jax.device_put(idle, self._replicated))
        self._no_stop = jax.device_put(np.zeros(slots, np.int32), self._replicated)
        self._jobs, self.capacity, self.steps_oversized = [None] * slots, capacity, 0
        for job, one in kept:
            self._put(job, one)

    def insert(self, job: Job, cache: ModelCache) -> None:
        self._put(job, (cache, job.sampling))

    def take_out(self, job: Job) -> Slots:
        self._jobs[slot := self._jobs.index(job)] = None
        return step.extract(self._cache_config, self._state, np.int32(slot))

    def launch(self, steps: int) -> None:
        self._in_flight = self._queue(steps, self._longest, self._no_stop)

    def collect(self, steps_ahead: int = 0) -> None:
        """With `steps_ahead` the next block is queued first, so that the device does not wait."""
        assert self._in_flight
        (block, count), self._in_flight = self._in_flight, None
        longest = self._longest + round_up(count, self.config.burst)
        if steps_ahead and longest + self.config.burst - 1 <= self.capacity:
            self._in_flight = self._queue(steps_ahead, longest, block.stop)
        block = jax.device_get(block)
        if block.stop.any():  # so the queued block takes no step
            self._in_flight = None
        self.steps_oversized = (self.steps_oversized + int(block.steps)) * self.is_oversized
        for job in self.running:
            taken = int(block.taken[slot := self._jobs.index(job)])
            job.blocks.append(jax.tree.map(itemgetter((slice(taken), slot)), block.rows))
            job.log_probabilities += block.log_probabilities[:taken, slot].tolist()
            job.steps += taken
            job.stop = Stop(block.stop[slot])

    @property
    def _longest(self) -> int:
        return max((job.length for job in self.running), default=0)

    def _put(self, job: Job, one: Slots) -> None:
        slot = next(slot for slot, own in enumerate(self._jobs) if not own or own.is_done)
        if self._replicated:  # so that one program serves, wherever the job comes from
            one = (one[0], jax.device_put(one[1], self._replicated))
        self._state = step.insert(self._cache_config, self._state, one, np.int32(slot))
        self._jobs[slot] = job

    def _queue(self, steps: int, longest: int, earlier_stop: Any) -> tuple[Block, int]:
        burst, params = self.config.burst, self._runtime.params
        steps = min(steps, (self.capacity - longest + 1) // burst * burst)
        self._state, block = step.decode_block(
            self.config, params, self._state, np.int32(steps), earlier_stop
        )
        return block, steps
