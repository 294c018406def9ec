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


class Seating:
    """All slots of a batch have one capacity, so a long job leaves room for fewer neighbours."""

    def __init__(self, shapes: Shapes, batches: dict[DecodeConfig, RunningBatch]) -> None:
        self._shapes, self._batches = shapes, batches
        self._ceiling = math.inf  # in bytes for a batch, once an allocation has failed

    def forget_failures(self) -> None:
        self._ceiling = math.inf

    def stay_below(self, batch: RunningBatch, refused: Size) -> None:
        """Keep later sizes smaller than one at which the device ran out of memory."""
        self._ceiling = RETRY_SHARE * state_bytes(batch.config, *refused)

    def most_jobs(self, batch: RunningBatch, capacity: int) -> int:
        """How many jobs the batch may hold at this capacity. It is at least one."""
        budget = min(self._shapes.slots_budget - self._bytes_beside(batch), self._ceiling)
        return min(batch.most_slots, self._shapes.fitting_slots(batch.config, capacity, budget))

    def would_crowd_others(self, batch: RunningBatch, capacity: int) -> bool:
        """Whether the first slot of a new batch would take memory that the others are using."""
        if batch.size.slots or not (taken := self._bytes_beside(batch)):
            return False
        return taken + state_bytes(batch.config, 1, capacity) > self._shapes.slots_budget

    def make_room(self, batch: RunningBatch, queued: Sequence[Job]) -> list[Job]:
        """Size the batch for its running jobs, and for as many of the `queued` as fit beside them.

        Returns the running jobs that had to be swapped out.
        """
        swapped: list[Job] = []
        while True:
            swapped += self._swap_out_excess(batch)
            jobs = self._first_that_fit(batch, batch.running + list(queued))
            size = self._size_for(batch, jobs)
            try:
                if size != batch.size or not batch.running:
                    batch.resize(size)
                return swapped
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size.slots == 1:
                    jobs[0].error = _too_long(jobs[0], size)
                    self.forget_failures()
                    return swapped
                self.stay_below(batch, size)

    def for_free_slots(self, batch: RunningBatch, ready: Sequence[Job]) -> list[Job]:
        """Those of the `ready` jobs that can join the batch as it is."""
        free = min(batch.size.slots, batch.most_slots) - len(batch.running)
        capacity = batch.size.capacity
        return [job for job in ready if self._shapes.batch_capacity([job]) <= capacity][:free]

    def _bytes_beside(self, batch: RunningBatch) -> int:
        others = (other for other in self._batches.values() if other is not batch)
        return sum(state_bytes(other.config, *other.size) for other in others if other.size.slots)

    def _fits(self, batch: RunningBatch, jobs: Sequence[Job]) -> bool:
        return len(jobs) <= self.most_jobs(batch, self._shapes.batch_capacity(jobs))

    def _first_that_fit(self, batch: RunningBatch, jobs: list[Job]) -> list[Job]:
        if self._fits(batch, jobs):
            return jobs
        counts = range(1, len(jobs) + 1)
        return jobs[: bisect_left(counts, True, key=lambda n: not self._fits(batch, jobs[:n]))]

    def _swap_out_excess(self, batch: RunningBatch) -> list[Job]:
        """Keep the most jobs running: the short ones as they are, or fewer in a longer cache."""
        running = batch.running
        if not running or self._fits(batch, running):
            return []
        needs = {job: self._shapes.batch_capacity([job]) for job in running}
        longest_first = sorted(running, key=needs.__getitem__, reverse=True)

        def kept_at(capacity: int) -> list[Job]:
            short_enough = [job for job in longest_first if needs[job] <= capacity]
            return short_enough[: self.most_jobs(batch, capacity)]

        kept = max(map(kept_at, sorted(set(needs.values()), reverse=True)), key=len)
        excess = [job for job in running if job not in kept]
        for job in excess:
            batch.swap_out(job)
        return excess

    def _size_for(self, batch: RunningBatch, jobs: Sequence[Job]) -> Size:
        """Grow at once, but shrink only when a smaller batch would have done for a while."""
        shapes, slots = self._shapes, batch.size.slots
        most = self.most_jobs(batch, shapes.batch_capacity(jobs))
        if len(jobs) > slots:
            slots = shapes.slots(len(jobs), most)
        fewer = min(shapes.slots(len(jobs), min(slots, most), shrinks=True), slots)
        capacity = max(shapes.batch_capacity(jobs, is_alone=slots == 1), batch.size.capacity)
        least = Size(fewer, min(shapes.batch_capacity(jobs, is_alone=fewer == 1), capacity))
        roomy = Size(slots, capacity)

        is_too_large = slots > slots_for(self.most_jobs(batch, capacity), batch.config.mesh)
        is_due = batch.steps_oversized >= STEPS_BEFORE_SHRINKING
        size = least if is_too_large or is_due else roomy
        batch.is_oversized = size != least
        return size


def _too_long(job: Job, size: Size) -> DeviceMemoryError:
    megabytes = state_bytes(job.config, *size) / 1e6
    return DeviceMemoryError(
        f"there is no memory for a cache of {size.capacity} positions ({megabytes:,.0f} MB), which "
        f"this request needs after {job.steps} steps; shorten its prompt, or lower max_steps"
    )
