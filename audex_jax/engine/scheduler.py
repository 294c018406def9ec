"""Continuous batching: which jobs wait, which are prefilled, and which batch each one joins."""

from collections import deque
from collections.abc import Callable

from audex_jax.common.caching import BoundedCache
from audex_jax.engine import prefill
from audex_jax.engine.batch import Batch
from audex_jax.engine.jobs import Job, charged
from audex_jax.engine.prefill import Prefill
from audex_jax.engine.runtime import LONG_CHUNK, Runtime
from audex_jax.engine.shapes import Shapes
from sampling.step import BLOCK_STEPS, DecodeConfig, ModelCache

KEPT_PROMPT_BYTES = 2**28
MAX_ONLINE_BATCHES = 4  # jobs whose configs differ cannot share one
SHORT_BLOCK_STEPS = 16  # while jobs may arrive, or a long prompt waits for its next chunk
STEPS_BEFORE_SHRINKING = 32


class Scheduler:
    """Offline, one batch runs at a time. Online, several do, and jobs start in order of arrival."""

    def __init__(self, runtime: Runtime, shapes: Shapes) -> None:
        self._runtime, self._shapes = runtime, shapes
        self._waiting: deque[Job] = deque()
        self._admitted: list[Job] = []
        self._prefills: list[Prefill] = []
        self._batches: dict[DecodeConfig, Batch] = {}
        # A sweep asks for each prompt under many settings and seeds.
        self._prompts: BoundedCache[ModelCache] = BoundedCache(KEPT_PROMPT_BYTES)

    @property
    def started(self) -> list[Job]:
        return [job for job in self._admitted if not job.is_done]

    def submit(self, jobs: list[Job], first: bool) -> None:
        """Offline, the next piece of a request goes `first`. Online, it waits its turn."""
        if first:
            self._waiting.extendleft(reversed(jobs))
        else:
            self._waiting.extend(jobs)

    def collect(self) -> list[Job]:
        """Wait for the blocks that are in flight. Returns the jobs that were given rows."""
        advanced: list[Job] = []
        for batch in self._batches.values():
            if batch.is_in_flight:
                advanced += (jobs := batch.running)
                with charged("decode", *jobs):
                    batch.collect(BLOCK_STEPS * self._can_look_ahead(batch))
        return advanced

    def fill(self) -> None:
        """Prefill waiting jobs, and put those that are ready in their batches."""
        self._admit()
        is_decoding = any(batch.running for batch in self._batches.values())
        while size := prefill.advance(self._runtime, self._prefills):
            if size == LONG_CHUNK and is_decoding:  # the running jobs get a turn
                break
        for batch in self._batches.values():
            own = [own for own in self._prefills if own.job.config == batch.config]
            own = [one for one in own if not one.job.is_done]
            if not batch.is_in_flight and (jobs := batch.running + [one.job for one in own]):
                with charged("prefill", *jobs):
                    self._fit(batch, jobs)
                    for ready in (one for one in own if not one.chunks):
                        batch.insert(ready.job, ready.cache)
                        self._prefills.remove(ready)

    def launch(self, steps_wanted: Callable[[list[Job]], int]) -> None:
        most = SHORT_BLOCK_STEPS if self._shapes.online or self._prefills else BLOCK_STEPS
        for batch in self._batches.values():
            if not batch.is_in_flight and (jobs := batch.running):
                with charged("decode", *jobs):
                    batch.launch(min(most, steps_wanted(jobs)))

    def take_failed(self) -> list[Job]:
        failed = [job for job in self._admitted if job.error]
        self._admitted = [job for job in self._admitted if not job.is_done]
        return failed

    def drop_ended(self) -> None:
        """A batch that has no job left is freed."""
        self._waiting = deque(job for job in self._waiting if not job.is_done)
        self._prefills = [own for own in self._prefills if not own.job.is_done]
        starting = {own.job.config for own in self._prefills}
        self._batches = {
            config: batch
            for config, batch in self._batches.items()
            if batch.running or config in starting
        }

    def _admit(self) -> None:
        online, count = self._shapes.online, len(self.started)
        for job in list(self._waiting):
            if job.config not in self._batches:
                if len(self._batches) < (MAX_ONLINE_BATCHES if online else 1):
                    alike = [own for own in self._waiting if own.config == job.config]
                    most = self._shapes.most_slots(alike)
                    self._batches[job.config] = Batch(self._runtime, job, most)
                elif online:  # or a job with an unusual config would never get its turn
                    return
                else:
                    continue
            if count >= self._batches[job.config].most_slots:
                return
            self._waiting.remove(job)
            self._admitted.append(job)
            count += 1
            with charged("prefill", job):
                self._prefills.append(self._prefill_of(job))

    def _prefill_of(self, job: Job) -> Prefill:
        is_repeatable = not self._shapes.online and len(self._waiting) > 0
        sections = [
            (job.prompt.shared, self._runtime.prefixes),
            (len(job.prompt) - 1, self._prompts if is_repeatable or len(self._prompts) else None),
        ]
        return Prefill(job, sections, self._shapes.capacity)

    def _fit(self, batch: Batch, jobs: list[Job]) -> None:
        """Grow at once, but shrink only when a smaller batch would have done for a while."""
        slots = batch.slots
        if len(jobs) > slots:
            slots = self._shapes.slots(len(jobs), batch.most_slots)
        capacity = max(self._shapes.batch_capacity(jobs, slots), batch.capacity)
        fewer = min(self._shapes.slots(len(jobs), slots, shrinks=True), slots)
        least = (fewer, min(self._shapes.batch_capacity(jobs, fewer), capacity))
        batch.is_oversized = least != (slots, capacity)
        if batch.is_oversized and batch.steps_oversized >= STEPS_BEFORE_SHRINKING:
            slots, capacity = least
        if (slots, capacity) != (batch.slots, batch.capacity) or not batch.running:
            batch.resize(slots, capacity)

    def _can_look_ahead(self, batch: Batch) -> bool:
        """Not if the host has something to do before the next block."""
        if batch.config.burst == 1 or self._shapes.online or self._prefills or not batch.running:
            return False
        has_room = len(batch.running) < batch.most_slots
        if has_room and any(job.config == batch.config for job in self._waiting):
            return False
        if batch.is_oversized:
            return False
        return not any(job.streams for job in batch.running)
