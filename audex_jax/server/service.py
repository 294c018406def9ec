"""A model at work for HTTP requests: from a body to its events."""

import asyncio
import logging
import queue
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from audex_jax.errors import AudexError, CheckpointError, InputError
from audex_jax.server import protocol
from audex_jax.server.engine import Engine, Event, Ticket
from audex_jax.server.formats import Encoder
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.speech import Speech
from audex_jax.tts import TTS
from audex_jax.voice import Voice

KEPT_OUTCOMES = 1024
WARM_UP_TEXT = "This sentence compiles the programs that requests will need. "

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exchange:
    """One request in the engine."""

    request: protocol.SpeechRequest
    encoder: Encoder
    ticket: Ticket
    events: asyncio.Queue[Event]
    id: str = field(default_factory=lambda: f"speech-{secrets.token_hex(12)}")

    def cancel(self) -> None:
        self.ticket.is_cancelled = True
        self.events.put_nowait(RefusalError("the client has gone", status=499))


class Service:
    def __init__(self, tts: TTS, name: str, voices: Mapping[str, Voice], limits: Limits) -> None:
        self.tts, self.name, self.voices, self.limits = tts, name, voices, limits
        for own, voice in voices.items():
            try:
                tts.stream("Any text.", speaker=voice).close()  # checks the voice, and no more
            except InputError as error:
                raise InputError(f"the voice {own}: {error}") from None
        self.engine = Engine(limits.batch)
        self.outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()
        # Encoding a clip takes a while, and should hold up neither the steps nor plain requests.
        self._reading, self._cloning = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def begin(self, body: bytes) -> Exchange:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def deliver(event: Event) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(events.put_nowait, event)

        request = await loop.run_in_executor(
            self._reading, protocol.parse, body, self.name, self.voices, self.limits
        )
        encoder = Encoder(request.response_format, self.tts.sample_rate, request.sample_rate)
        pool = self._cloning if "ref_audio" in request.options else self._reading
        streams = request.stream_format is not None
        ticket = await loop.run_in_executor(
            pool, self._ticket, request.text, request.options, streams, deliver
        )
        self.engine.submit(ticket)
        return Exchange(request, encoder, ticket, events)

    def note(self, exchange: Exchange, outcome: dict[str, Any]) -> None:
        self.outcomes[exchange.id] = outcome
        while len(self.outcomes) > KEPT_OUTCOMES:
            self.outcomes.popitem(last=False)

    def warm_up(self) -> None:
        """Compile what usual requests need, so that the first caller does not wait for it."""
        tts, guidance = self.tts, self.tts.guidance
        scales = {tts.settings().get("cfg_scale"), guidance and guidance.guided}
        whole_piece = (WARM_UP_TEXT * 99)[: tts.config.piece_chars - 1]
        for scale in scales:
            options = {"cfg_scale": scale}
            for texts in (["Ready."], [whole_piece], ["One.", "Two."][: self.limits.batch]):
                self._until_first_audio(texts, options)
        tts.decode(np.zeros((1, tts.config.codec.codebooks), int))

    def close(self) -> None:
        self.engine.close()
        for pool in (self._reading, self._cloning):
            pool.shutdown(cancel_futures=True)

    def _ticket(
        self, text: str, options: dict[str, Any], streams: bool, deliver: Callable[[Event], None]
    ) -> Ticket:
        tts, deployment = self.tts, self.tts._deployment
        try:
            utterance = tts._utterance(tts._family, text, options)
        except InputError as error:
            raise InputError(str(error).replace(tts.name, self.name)) from None
        except CheckpointError as error:  # its message may name the server's own paths
            log.error("%s", error)
            raise AudexError(
                "the model lacks a file that this needs; see the server's log"
            ) from None
        if not streams:
            return Ticket(utterance, deliver, None)
        utterance.check_streams()
        return Ticket(utterance, deliver, (deployment.first_chunk_frames, deployment.chunk_frames))

    def _until_first_audio(self, texts: list[str], options: dict[str, Any]) -> None:
        inboxes = [queue.SimpleQueue[Event]() for _ in texts]
        tickets = [
            self._ticket(text, options, True, inbox.put)
            for text, inbox in zip(texts, inboxes, strict=True)
        ]
        self.engine.submit(*tickets)
        for ticket, inbox in zip(tickets, inboxes, strict=True):
            inbox.get()
            ticket.is_cancelled = True


def outcome_of(speech: Speech) -> dict[str, Any]:
    asked, drawn = sum(len(piece.prompt_ids) for piece in speech.pieces), len(speech.rows)
    return {
        "stop_reason": speech.stop_reason,
        "finish_reason": "length" if speech.stop_reason.is_cut_off else "stop",
        "flags": speech.flags,
        "seconds": speech.seconds,
        "usage": {"input_tokens": asked, "output_tokens": drawn, "total_tokens": asked + drawn},
    }
