"""The thread that steps the engine, and passes each request its events."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from audex_jax.audio.clips import Samples
from audex_jax.common.errors import AudexError
from audex_jax.engine.loop import Chunk, Engine, EngineRequest, Event, Failed, Finished

UNREAD_CHUNKS = 8  # a request with more than these is paused
PAUSED_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Ticket:
    """One request in the engine, as the event loop sees it. Leaving its block frees its slot."""

    def __init__(self, request: EngineRequest) -> None:
        self.request, self.is_cancelled = request, False
        self.result: Any = None
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event]()

    def __enter__(self) -> "Ticket":
        return self

    def __exit__(self, *_: object) -> None:
        self.is_cancelled = True

    @property
    def is_unread(self) -> bool:
        return self._events.qsize() > UNREAD_CHUNKS

    def deliver(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def chunks(self) -> AsyncIterator[Samples | str]:
        """Its audio and text, if it streams. After them, `result` is set."""
        while not isinstance(event := await self._events.get(), Finished):
            if isinstance(event, Failed):
                raise _shown(event.error)
            yield event.audio if isinstance(event, Chunk) else event.text
        self.result = event.result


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

    def submit(self, request: EngineRequest) -> Ticket:
        self._arrivals.put(ticket := Ticket(request))
        return ticket

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _serve(self) -> None:
        engine, tickets = self._engine, self._tickets
        while self._admit():
            for request_id, ticket in list(tickets.items()):
                if ticket.is_cancelled:
                    engine.abort(request_id)
                    del tickets[request_id]
                else:
                    (engine.pause if ticket.is_unread else engine.resume)(request_id)
            events, self._running = engine.step(), engine.running
            for event in events:
                tickets[event.request_id].deliver(event)
                if isinstance(event, Finished | Failed):
                    del tickets[event.request_id]

    def _admit(self) -> bool:
        """Take all that has arrived, and wait if there is nothing to do. False when closing."""
        with suppress(queue.Empty):
            while self._engine.is_idle or not self._arrivals.empty():
                ticket = self._arrivals.get(timeout=PAUSED_POLL_SECONDS if self._tickets else None)
                if ticket is None:
                    return False
                self._tickets[self._engine.add(ticket.request)] = ticket
        return True


def _shown(error: Exception) -> AudexError:
    """An error that we did not foresee may name the server's own paths."""
    if isinstance(error, AudexError):
        return error
    log.error("Generation failed", exc_info=error)
    return AudexError(f"the engine failed with {type(error).__name__}; see the server's log")
