"""The thread that steps the engine, and passes each request its events."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from audex_jax.audio.clips import Samples
from audex_jax.common.errors import AudexError
from audex_jax.engine.loop import Chunk, Engine, Failed, Request
from audex_jax.synthesis.speech import Speech

Event = Samples | Speech | AudexError  # chunks if it streams, and then one of the other two

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Ticket:
    request: Request
    deliver: Callable[[Event], None]
    is_cancelled: bool = False


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._running = engine, 0
        self._arrivals = queue.SimpleQueue[Ticket | None]()
        self._tickets: dict[int, Ticket] = {}
        self._thread = threading.Thread(target=self._serve, name="audex-engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> dict[str, int]:
        waiting = max(len(self._tickets) - self._running, 0) + self._arrivals.qsize()
        return {"running": self._running, "waiting": waiting}

    def submit(self, ticket: Ticket) -> None:
        self._arrivals.put(ticket)

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _serve(self) -> None:
        engine, tickets = self._engine, self._tickets
        while True:
            while not (tickets and self._arrivals.empty()):
                if (ticket := self._arrivals.get()) is None:
                    return
                tickets[engine.add(ticket.request)] = ticket
            for request_id in [key for key, own in tickets.items() if own.is_cancelled]:
                engine.abort(request_id)
                del tickets[request_id]
            events, self._running = engine.step(), engine.running
            for event in events:
                if isinstance(event, Chunk):
                    tickets[event.request_id].deliver(event.audio)
                else:
                    last = _shown(event.error) if isinstance(event, Failed) else event.result
                    tickets.pop(event.request_id).deliver(last)


def _shown(error: Exception) -> AudexError:
    """An error that we did not foresee may name the server's own paths."""
    if isinstance(error, AudexError):
        return error
    log.error("Generation failed", exc_info=error)
    return AudexError(f"the engine failed with {type(error).__name__}; see the server's log")
