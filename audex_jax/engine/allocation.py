"""Keeping the batches within memory: how large each one is, and which jobs have its slots."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from audex_jax.backend.memory import is_out_of_memory
from audex_jax.common.errors import DeviceMemoryError
from audex_jax.common.sizes import slots_for
from audex_jax.engine.batch import RunningBatch
from audex_jax.engine.jobs import Job
from audex_jax.engine.resizing import Size
from audex_jax.engine.shapes import Shapes, state_bytes
from sampling.step import DecodeConfig

STEPS_BEFORE_SHRINKING = 32
RETRY_SHARE = 0.75  # of a size that could not be allocated


class SlotAllocator:
    """Sizes each batch to fit memory, and preempts the jobs for which it has no room.

    All slots of a batch have one capacity, so a long job leaves room for fewer neighbours.
    """

    def __init__(self, shapes: Shapes, batches: dict[DecodeConfig, RunningBatch]) -> None:
        self._shapes = shapes
        self._batches = batches
        self._ceiling = math.inf  # in bytes for a batch, once an allocation has failed

    def lower_ceiling(self, batch: RunningBatch, refused: Size) -> None:
        """Keep later sizes smaller than one at which the device ran out of memory."""
        self._ceiling = RETRY_SHARE * state_bytes(batch.config, *refused)

    def reset_ceiling(self) -> None:
        """Forget that the device has run out of memory."""
        self._ceiling = math.inf

    def max_jobs(self, batch: RunningBatch, capacity: int) -> int:
        """Return how many jobs the batch may hold at this capacity. It is at least one."""
        budget = min(self._shapes.slots_budget - self._bytes_of_others(batch), self._ceiling)
        return min(batch.max_slots, self._shapes.fitting_slots(batch.config, capacity, budget))

    def would_crowd_others(self, batch: RunningBatch, capacity: int) -> bool:
        """Whether the first slot of a new batch would take memory that the others are using."""
        if batch.size.slots:
            return False
        used_bytes = self._bytes_of_others(batch)
        if not used_bytes:
            return False
        return used_bytes + state_bytes(batch.config, 1, capacity) > self._shapes.slots_budget

    def allocate(self, batch: RunningBatch, joining: Sequence[Job]) -> list[Job]:
        """Size the batch for its running jobs, and for as many of `joining` as fit beside them.

        Returns the running jobs that had to be preempted.
        """
        preempted: list[Job] = []
        while True:
            preempted += self._preempt_excess(batch)
            jobs = self._first_that_fit(batch, [*batch.running, *joining])
            size = self._choose_size(batch, jobs)
            try:
                if size != batch.size or not batch.running:
                    batch.resize(size)
                return preempted
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size.slots == 1:
                    jobs[0].error = _too_long_error(jobs[0], size)
                    self.reset_ceiling()
                    return preempted
                self.lower_ceiling(batch, size)

    def select_for_free_slots(self, batch: RunningBatch, ready: Sequence[Job]) -> list[Job]:
        """Return those of the `ready` jobs that can join the batch as it is."""
        free_slots = min(batch.size.slots, batch.max_slots) - len(batch.running)
        capacity = batch.size.capacity
        short_enough = [job for job in ready if self._shapes.batch_capacity([job]) <= capacity]
        return short_enough[:free_slots]

    def _bytes_of_others(self, batch: RunningBatch) -> int:
        others = (other for other in self._batches.values() if other is not batch)
        return sum(state_bytes(other.config, *other.size) for other in others if other.size.slots)

    def _fits(self, batch: RunningBatch, jobs: Sequence[Job]) -> bool:
        return len(jobs) <= self.max_jobs(batch, self._shapes.batch_capacity(jobs))

    def _first_that_fit(self, batch: RunningBatch, jobs: list[Job]) -> list[Job]:
        """Return as many jobs from the front as fit the batch together."""
        if self._fits(batch, jobs):
            return jobs

        def is_too_many(count: int) -> bool:
            return not self._fits(batch, jobs[:count])

        fitting_count = bisect_left(range(1, len(jobs) + 1), True, key=is_too_many)
        return jobs[:fitting_count]

    def _preempt_excess(self, batch: RunningBatch) -> list[Job]:
        """Swap out the fewest jobs that let the rest fit, and return them.

        Either the short jobs stay as they are, or fewer stay in a longer cache.
        """
        running = batch.running
        if not running or self._fits(batch, running):
            return []
        capacities = {job: self._shapes.batch_capacity([job]) for job in running}
        longest_first = sorted(running, key=lambda job: capacities[job], reverse=True)

        staying: list[Job] = []
        for capacity in sorted(set(capacities.values()), reverse=True):
            short_enough = [job for job in longest_first if capacities[job] <= capacity]
            fitting = short_enough[: self.max_jobs(batch, capacity)]
            if len(fitting) > len(staying):
                staying = fitting

        preempted = [job for job in running if job not in staying]
        for job in preempted:
            batch.swap_out(job)
        return preempted

    def _choose_size(self, batch: RunningBatch, jobs: Sequence[Job]) -> Size:
        """Grow at once, but shrink only when a smaller batch would have done for a while."""
        shapes = self._shapes
        max_jobs = self.max_jobs(batch, shapes.batch_capacity(jobs))

        slots = batch.size.slots
        if len(jobs) > slots:
            slots = shapes.slots(len(jobs), max_jobs)
        capacity = max(shapes.batch_capacity(jobs, is_alone=slots == 1), batch.size.capacity)
        grown = Size(slots, capacity)

        min_slots = min(shapes.slots(len(jobs), min(slots, max_jobs), shrinks=True), slots)
        min_capacity = min(shapes.batch_capacity(jobs, is_alone=min_slots == 1), capacity)
        smallest = Size(min_slots, min_capacity)

        is_too_large = slots > slots_for(self.max_jobs(batch, capacity), batch.config.mesh)
        is_due_to_shrink = batch.steps_oversized >= STEPS_BEFORE_SHRINKING
        size = smallest if is_too_large or is_due_to_shrink else grown
        batch.is_oversized = size != smallest
        return size


def _too_long_error(job: Job, size: Size) -> DeviceMemoryError:
    megabytes = state_bytes(job.config, *size) / 1e6
    return DeviceMemoryError(
        f"there is no memory for a cache of {size.capacity} positions ({megabytes:,.0f} MB), which "
        f"this request needs after {job.steps} steps; shorten its prompt, or lower max_steps"
    )
