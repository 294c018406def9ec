"""Continuous batching: which jobs wait, which are prefilled, and which batch each one joins."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from audex_jax.backend.memory import is_out_of_memory
from audex_jax.common.caching import BoundedCache
from audex_jax.common.errors import DeviceMemoryError
from audex_jax.engine import mixing, prefill
from audex_jax.engine.batch import RunningBatch
from audex_jax.engine.jobs import Job, charged
from audex_jax.engine.prefill import Prefill
from audex_jax.engine.runtime import LONG_CHUNK, SHORT_CHUNK, Runtime
from audex_jax.engine.seating import Seating
from audex_jax.engine.shapes import Shapes
from sampling.step import BLOCK_STEPS, DecodeConfig, ModelCache

KEPT_PROMPT_BYTES = 2**28
MAX_ONLINE_BATCHES = 4  # jobs whose configs differ cannot share one
SHORT_BLOCK_STEPS = 16  # while jobs may arrive, or a long prompt waits for its next chunk


class Scheduler:
    """Offline, one batch runs at a time. Online, several do, and jobs start in order of arrival."""

    def __init__(self, runtime: Runtime, shapes: Shapes) -> None:
        self._runtime, self._shapes = runtime, shapes
        self._waiting: deque[Job] = deque()
        self._admitted: list[Job] = []
        self._prefills: list[Prefill] = []  # of the admitted jobs that have no slot yet
        self._batches: dict[DecodeConfig, RunningBatch] = {}
        self._seating = Seating(shapes, self._batches)
        # A sweep asks for each prompt under many settings and seeds.
        self._prompts: BoundedCache[ModelCache] = BoundedCache(KEPT_PROMPT_BYTES)

    @property
    def started(self) -> list[Job]:
        return [job for job in self._admitted if not job.is_done]

    @property
    def has_backlog(self) -> bool:
        """Whether there are jobs to take every slot that comes free."""
        return any(self._is_awaited(batch) for batch in self._batches.values())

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
                jobs = batch.running
                with charged("decode", *jobs), self._restarting_if_full(batch):
                    batch.collect(BLOCK_STEPS if self._can_look_ahead(batch) else 0)
                    advanced += jobs
        return advanced

    def fill(self) -> None:
        """Prefill waiting jobs, and put each in its batch as soon as it is ready."""
        is_decoding = any(batch.running for batch in self._batches.values())
        self._mix_guidance()
        self._admit()
        for batch in self._batches.values():
            self._make_room(batch)
        self._seat_ready()
        while size := prefill.advance(self._runtime, self._prefills, self._shapes):
            self._seat_ready()
            if size == LONG_CHUNK and is_decoding:  # the running jobs get a turn
                break
        self._seat_ready()  # a prompt that was kept whole needed no call

    def launch(self, steps_wanted: Callable[[list[Job]], int]) -> None:
        most = SHORT_BLOCK_STEPS if self._shapes.online or self._is_prefilling else BLOCK_STEPS
        for batch in self._batches.values():
            if not batch.is_in_flight and (jobs := batch.running):
                with charged("decode", *jobs), self._restarting_if_full(batch):
                    batch.launch(min(most, steps_wanted(jobs)))

    def take_failed(self) -> list[Job]:
        failed = [job for job in self._admitted if job.error]
        self._admitted = self.started
        return failed

    def drop_ended(self) -> None:
        """Forget the jobs that have ended, and free each batch that has none left."""
        self._waiting = deque(job for job in self._waiting if not job.is_aborted)
        self._prefills = [queued for queued in self._prefills if not queued.job.is_done]
        for config, batch in list(self._batches.items()):
            if not batch.running and not self._queue_of(batch):
                del self._batches[config]
        if not self._batches:
            self._seating.forget_failures()

    @property
    def _is_prefilling(self) -> bool:
        return any(queued.chunks for queued in self._prefills)

    def _queue_of(self, batch: RunningBatch) -> list[Prefill]:
        live = (queued for queued in self._prefills if not queued.job.is_done)
        return [queued for queued in live if queued.job.config == batch.config]

    def _is_awaited(self, batch: RunningBatch) -> bool:
        return bool(self._queue_of(batch)) or any(
            job.config == batch.config for job in self._waiting
        )

    def _mix_guidance(self) -> None:
        """Let unguided jobs join the guided ones, if all of them then run at once."""
        if self._shapes.online or not self._waiting:
            return
        jobs = [*self.started, *self._waiting]
        if len(jobs) > mixing.most_mixed_jobs(self._shapes.is_on_cpu):
            return
        for config in dict.fromkeys(job.config for job in jobs if job.config.spec.branches == 2):
            guided = [job for job in jobs if job.config == config]
            unguided = [job for job in self._waiting if mixing.can_join(job, config)]
            if not unguided or unguided[0].config in self._batches:
                continue
            capacity = self._shapes.batch_capacity(guided + unguided)
            fitting = self._shapes.fitting_slots(config, capacity, self._shapes.slots_budget)
            if len(guided) + len(unguided) <= min(fitting, self._shapes.most_slots(guided)):
                mixing.give_second_branch(unguided, config)

    def _admit(self) -> None:
        for job in self._admissible():
            self._waiting.remove(job)
            self._admitted.append(job)
            job.beginning = (job.sampling, job.head_start)
            with charged("prefill", job):
                self._prefills.append(self._prefill_of(job))

    def _admissible(self) -> list[Job]:
        """The waiting jobs that may start, in order, up to the first that finds no room."""
        started, chosen = self.started, list[Job]()
        counts: dict[RunningBatch, int] = {}
        capacities: dict[RunningBatch, int] = {}
        for job in self._waiting:
            batch = self._batch_for(job)
            if batch is None and self._shapes.online:
                break  # or a job with an unusual config would never get its turn
            if batch is None:
                continue
            if batch not in counts:
                members = [other for other in started if other.config == batch.config]
                counts[batch] = len(members)
                capacities[batch] = self._shapes.batch_capacity([*members, job])
            counts[batch] += 1
            capacities[batch] = max(capacities[batch], self._shapes.batch_capacity([job]))
            # The batch size bounds the jobs of all batches together, and memory those of each.
            has_slot = len(started) + len(chosen) < batch.most_slots
            has_memory = counts[batch] <= self._seating.most_jobs(batch, capacities[batch])
            if self._seating.would_crowd_others(batch, capacities[batch]):
                break
            fills_a_prefill = len(chosen) % self._prefilled_together(batch, job) > 0
            if not (has_slot and has_memory) and not fills_a_prefill:
                break
            chosen.append(job)
        return chosen

    def _prefilled_together(self, batch: RunningBatch, job: Job) -> int:
        """How many jobs start when one slot comes free. The others then wait with their caches.

        An accelerator reads its weights for one prompt no faster than for many.
        """
        if self._shapes.online or self._shapes.is_on_cpu:
            return 1
        capacity = self._shapes.capacity(len(job.prompt))
        return min(self._shapes.prefill_width(job.config, SHORT_CHUNK, capacity), batch.most_slots)

    def _batch_for(self, job: Job) -> RunningBatch | None:
        """The batch of the job's config, which is opened if another may run."""
        has_room = len(self._batches) < (MAX_ONLINE_BATCHES if self._shapes.online else 1)
        if has_room and job.config not in self._batches:
            alike = [other for other in self._waiting if other.config == job.config]
            self._batches[job.config] = RunningBatch(
                self._runtime, job, self._shapes.most_slots(alike)
            )
        return self._batches.get(job.config)

    def _prefill_of(self, job: Job) -> Prefill:
        is_repeatable = not self._shapes.online and len(self._waiting) > 0
        sections = [
            (job.prompt.shared, self._runtime.prefixes),
            (len(job.prompt) - 1, self._prompts if is_repeatable or len(self._prompts) else None),
        ]
        return Prefill(job, sections, self._shapes.capacity)

    def _make_room(self, batch: RunningBatch) -> None:
        queued = [queued.job for queued in self._queue_of(batch)]
        if batch.is_in_flight or not (jobs := batch.running + queued):
            return
        with charged("prefill", *jobs), self._restarting_if_full(batch):
            swapped = self._seating.make_room(batch, queued)
            self._prefills[:0] = map(self._prefill_of, swapped)  # they are the next to get a slot

    @contextmanager
    def _restarting_if_full(self, batch: RunningBatch) -> Iterator[None]:
        """If the device runs out of memory, start the batch's jobs again in a smaller batch.

        The call that failed may have used up their state.
        """
        try:
            yield
        except Exception as error:
            if batch.size.slots <= 1 or not is_out_of_memory(error):
                raise
            self._seating.stay_below(batch, batch.size)
            batch.clear()
            queued = {waiting.job for waiting in self._prefills}
            lost = [job for job in self.started if job.config == batch.config and job not in queued]
            for job in lost:
                if job.streams and job.steps:  # a batch of another size may round otherwise
                    job.error = DeviceMemoryError("the device ran out of memory during the stream")
                else:
                    job.restart()
                    self._prefills.append(self._prefill_of(job))

    def _seat_ready(self) -> None:
        for batch in self._batches.values():
            ready = {queued.job: queued for queued in self._queue_of(batch) if not queued.chunks}
            if batch.is_in_flight or not ready:
                continue
            joining = self._seating.for_free_slots(batch, list(ready))
            with charged("prefill", *batch.running, *joining):
                for job in joining:
                    batch.insert(job, ready[job].cache)
                    job.head_start = None
                    self._prefills.remove(ready[job])

    def _can_look_ahead(self, batch: RunningBatch) -> bool:
        """Whether the next block can be queued at once, since the host has nothing to do first."""
        running = batch.running
        if batch.config.burst == 1 or self._shapes.online or self._is_prefilling or not running:
            return False
        if batch.is_oversized or batch.has_dropped_job or any(job.streams for job in running):
            return False
        return len(running) == batch.most_slots or not self._is_awaited(batch)
