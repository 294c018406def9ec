"""Continuous batching: jobs share a step, and a finished job's slot goes to the next one."""

import math
from collections import deque
from collections.abc import Container
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from audex_jax.engine.caching import BoundedCache, content_digest, size_in_bytes
from audex_jax.engine.jobs import Job
from audex_jax.engine.memory import batch_budget
from audex_jax.engine.runtime import LONG_CHUNK, Runtime, storage_program
from audex_jax.engine.sizes import bucket, data_shards, round_up, slots_for
from audex_jax.engine.timing import timed
from sampling import step
from sampling.settings import Stop
from sampling.step import BLOCK_STEPS, Block, Memory, Program

MAX_DEFAULT_SLOTS, KEPT_PROMPT_BYTES = 32, 2**28
# A new cache has room for a sentence, so most requests finish without it growing. Every step reads
# all of it, which costs a lone request little and a full batch a third of its time.
ROOM_ALONE, ROOM_IN_BATCH = 320, 192


def first_capacity(job: Job, slots: int) -> int:
    room = ROOM_ALONE if slots == 1 else ROOM_IN_BATCH
    return bucket(len(job.prompt) + min(job.limit, room), LONG_CHUNK)


class Batch:
    """Slots that run one program."""

    def __init__(
        self, runtime: Runtime, first: Job, slots: int, keeps_prompts: bool = True
    ) -> None:
        self.program, self._storage = first.program, storage_program(first.program)
        self.jobs: list[Job | None] = [None] * slots
        self.capacity = first_capacity(first, slots)
        self._runtime = runtime
        # A sweep asks for each prompt under many settings and seeds.
        self._prompts: BoundedCache[Memory] = BoundedCache(KEPT_PROMPT_BYTES * keeps_prompts)
        idle = jax.tree.map(lambda a: np.zeros((slots, *a.shape[1:]), a.dtype), first.cursor)
        replicated = runtime.mesh and NamedSharding(runtime.mesh, PartitionSpec())
        with timed("prefill", first.timing):
            memory = step.empty_memory(self._storage, slots, self.capacity)
            self._state = (memory, jax.device_put(idle, replicated))
        self._no_stop = jax.device_put(np.zeros(slots, np.int32), replicated)
        self._queued: tuple[Block, int] | None = None

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job]

    @property
    def is_ahead(self) -> bool:
        return self._queued is not None

    def admit(self, job: Job) -> None:
        slot = self.jobs.index(None)
        with timed("prefill", job.timing):
            read = partial(self._runtime.read_prompt, self.program, job.prompt, job.head_start)
            is_kept = len(self.jobs) > 1 and job.head_start is None
            key = (job.prompt.shared, content_digest(job.prompt.rows))
            memory = self._prompts.get(key, read) if is_kept else read()
            self._make_room(first_capacity(job, len(self.jobs)))
            request = (memory, job.cursor)
            self._state = step.seat(self._storage, self._state, request, np.int32(slot))
            jax.block_until_ready(self._state[1].step)
        self.jobs[slot] = job

    def keep_only(self, jobs: Container[Job]) -> None:
        """Free the other jobs' slots. What a free slot goes on drawing is never read."""
        self.jobs = [job if job in jobs else None for job in self.jobs]

    def advance(self, steps: int, *, looks_ahead: bool = False) -> list[Job]:
        """Take up to `steps` steps. Returns the jobs that finished.

        If it `looks_ahead`, the next block is queued before this one is fetched, so that the device
        does not wait for the host. Nothing may be admitted while the batch `is_ahead`.
        """
        running, burst = self.running, self.program.burst
        with timed("decode", *(job.timing for job in running)):
            longest = max(len(job.prompt) + job.steps for job in running)
            self._make_room(longest + burst - 1)
            block, count = self._queued or self._queue(steps, longest)
            longest, self._queued = longest + round_up(count, burst), None
            if looks_ahead and longest + burst - 1 <= self.capacity:
                self._queued = self._queue(steps, longest, block.stop)
            block = jax.device_get(block)
            if block.stop.any():  # so the queued block takes no step
                self._queued = None
        for slot, job in enumerate(self.jobs):
            if job:
                taken = int(block.taken[slot])
                job.blocks.append(jax.tree.map(itemgetter((slice(taken), slot)), block.rows))
                job.log_probabilities += block.log_probabilities[:taken, slot].tolist()
                job.steps += taken
                job.stop = Stop(block.stop[slot])
        self.jobs = [job if job and not job.is_done else None for job in self.jobs]
        return [job for job in running if job.is_done]

    def _queue(self, steps: int, longest: int, earlier_stop: Any = None) -> tuple[Block, int]:
        """A block on its way, and how many steps it was asked for."""
        burst, params = self.program.burst, self._runtime.params
        steps = min(steps, BLOCK_STEPS, (self.capacity - longest + 1) // burst * burst)
        stop = self._no_stop if earlier_stop is None else earlier_stop
        self._state, block = step.decode_block(
            self.program, params, self._state, np.int32(steps), stop
        )
        return block, steps

    def _make_room(self, length: int) -> None:
        if length > self.capacity:
            self.capacity = bucket(length)
            memory, cursor = self._state
            memory = step.with_capacity(self._storage, memory, len(self.jobs), self.capacity)
            self._state = (memory, cursor)


class Scheduler:
    """Runs jobs in order, one batch at a time; a batch takes every waiting job of its program."""

    def __init__(self, runtime: Runtime, batch_size: int | None = None) -> None:
        self._runtime, self._batch_size = runtime, batch_size
        self._waiting: dict[Program, deque[Job]] = {}
        self._batch: Batch | None = None

    @property
    def is_busy(self) -> bool:
        return any(self._waiting.values()) or bool(self._batch and self._batch.running)

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        queue = self._waiting.setdefault(job.program, deque())
        queue.insert(0 if urgent else len(queue), job)

    def advance(self, steps: int | None = None) -> list[Job]:
        """Fill the free slots and take a block of steps. Returns the jobs that finished.

        A stream says how many `steps` it wants, and its codec then has the device to itself.
        """
        if not (self._batch and (self._batch.running or self._waiting[self._batch.program])):
            self._batch = None  # frees its memory before the next one is made
            queue = next(queue for queue in self._waiting.values() if queue)
            wanted = self._wanted_slots(queue)
            slots = 1 if wanted == 1 else slots_for(wanted, self._runtime.mesh)
            self._batch = Batch(self._runtime, queue[0], slots)
        queue = self._waiting[self._batch.program]
        while queue and None in self._batch.jobs and not self._batch.is_ahead:
            self._batch.admit(queue.popleft())
        can_admit = bool(queue) and None in self._batch.jobs
        looks_ahead = steps is None and self._batch.program.burst > 1 and not can_admit
        return self._batch.advance(steps or BLOCK_STEPS, looks_ahead=looks_ahead)

    def _wanted_slots(self, queue: deque[Job]) -> int:
        if self._batch_size or len(queue) == 1:
            return min(bucket(len(queue)), self._batch_size or 1)
        # Any job may run to its limit, and a cache that grows is briefly held twice.
        capacity = bucket(max(len(job.prompt) + job.limit for job in queue))
        slot = step.empty_memory.eval_shape(storage_program(queue[0].program), 1, capacity)
        fitting = batch_budget() // (2 * size_in_bytes(slot))
        each_shard = min(MAX_DEFAULT_SLOTS, bucket(fitting + 1) // 2 or 1)
        most = min(bucket(len(queue)), each_shard * data_shards(self._runtime.mesh))
        # Even waves, so that the last one does not run mostly empty.
        waves = math.ceil(len(queue) / most)
        return min(most, round_up(math.ceil(len(queue) / waves), 8))


def run_jobs(runtime: Runtime, jobs: list[Job]) -> list[Job]:
    scheduler = Scheduler(runtime)
    for job in jobs:
        scheduler.submit(job)
    while scheduler.is_busy:
        scheduler.advance()
    return jobs
