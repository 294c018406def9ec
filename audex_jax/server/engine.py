"""The thread that runs every request's steps, in batches that requests join and leave."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from audex_jax.audio.clips import Samples
from audex_jax.engine.decoding import Decoding
from audex_jax.engine.jobs import Job
from audex_jax.engine.scheduler import Batch
from audex_jax.engine.sizes import slots_for
from audex_jax.errors import AudexError
from audex_jax.generation import Utterance
from audex_jax.speech import Speech
from audex_jax.streaming import Chunks

Event = Samples | Speech | AudexError  # chunks if it streams, and then one of the other two

MAX_BATCHES = 4  # requests whose plans differ cannot share one
STEPS_AT_A_TIME = 16  # between looks at who has come or gone

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Ticket:
    utterance: Utterance
    deliver: Callable[[Event], None]
    chunk_frames: tuple[int, int] | None  # the first chunk's and the others', if it streams
    is_cancelled: bool = False
    chunks: Chunks | None = None


class Engine:
    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._is_closed = batch_size, False
        self._waiting: deque[tuple[Job, Ticket]] = deque()
        self._running: dict[Job, Ticket] = {}
        self._batches: list[Batch] = []
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="audex-engine", daemon=True)
        self._arrivals: deque[Ticket] = deque()
        self._thread.start()

    @property
    def load(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._waiting) + len(self._arrivals)}

    def submit(self, *tickets: Ticket) -> None:
        self._arrivals.extend(tickets)
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _serve(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            while self._arrivals:
                ticket = self._arrivals.popleft()
                self._guarded(partial(self._enqueue, ticket, self._waiting.append), ticket)
            self._drop_cancelled()
            self._admit()
            for batch in self._batches:
                tickets = [self._running[job] for job in batch.running]
                self._guarded(partial(self._advance, batch), *tickets)
            if not (self._batches or self._waiting or self._is_closed):
                self._wake.wait()

    def _guarded(self, work: Callable[[], None], *affected: Ticket) -> None:
        """Whatever fails, its requests are answered and the others go on."""
        try:
            work()
        except Exception as error:
            if not isinstance(error, AudexError):
                log.exception("Generation failed")
                error = AudexError(
                    f"the engine failed with {type(error).__name__}; see the server's log"
                )
            for ticket in affected:
                ticket.is_cancelled = True
                ticket.deliver(error)

    def _enqueue(self, ticket: Ticket, put: Callable[[tuple[Job, Ticket]], None]) -> None:
        (job,) = ticket.utterance.next_jobs()
        ticket.chunks = ticket.chunk_frames and Chunks(ticket.utterance, job, *ticket.chunk_frames)
        put((job, ticket))

    def _drop_cancelled(self) -> None:
        self._waiting = deque(entry for entry in self._waiting if not entry[1].is_cancelled)
        self._running = {
            job: ticket for job, ticket in self._running.items() if not ticket.is_cancelled
        }
        for batch in self._batches:
            batch.keep_only(self._running)
        self._batches = [batch for batch in self._batches if batch.running]

    def _admit(self) -> None:
        """In order of arrival, so that a request with an unusual plan gets its turn."""
        while self._waiting and len(self._running) < self._batch_size:
            job, ticket = self._waiting[0]
            own = [batch for batch in self._batches if batch.program == job.program]
            batch = next((batch for batch in own if None in batch.jobs), None)
            if batch is None and len(self._batches) >= MAX_BATCHES:
                break
            self._waiting.popleft()
            # Empty slots cost as much as full ones, so a lone request gets a batch of one.
            is_alone = not own and all(other.program != job.program for other, _ in self._waiting)
            slots = 1 if is_alone else slots_for(self._batch_size, job.program.mesh)
            self._guarded(partial(self._seat, job, ticket, batch, slots), ticket)
        self._batches = [batch for batch in self._batches if batch.running]

    def _seat(self, job: Job, ticket: Ticket, batch: Batch | None, slots: int) -> None:
        if batch is None:
            batch = Batch(ticket.utterance.runtime, job, slots, keeps_prompts=False)
            self._batches.append(batch)
        batch.admit(job)
        self._running[job] = ticket

    def _advance(self, batch: Batch) -> None:
        tickets = {job: self._running[job] for job in batch.running}
        wanted = (ticket.chunks.steps_wanted for ticket in tickets.values() if ticket.chunks)
        batch.advance(min([STEPS_AT_A_TIME, *wanted]))
        for job, ticket in tickets.items():
            if job.is_done:
                del self._running[job]
            self._guarded(partial(self._collect, job, ticket), ticket)

    def _collect(self, job: Job, ticket: Ticket) -> None:
        utterance = ticket.utterance
        if ticket.chunks and len(chunk := ticket.chunks.take()):
            ticket.deliver(chunk)
        if not job.is_done:
            return
        if not ticket.chunks:
            utterance.complete(job, partial(Decoding(*utterance.codec).push, final=True))
        if utterance.is_done:
            ticket.deliver(utterance.speech)
        else:
            self._enqueue(ticket, self._waiting.appendleft)
