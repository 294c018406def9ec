"""A model at work for HTTP requests: from a body to its events."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from audex_jax.api.tts import TTS
from audex_jax.common.errors import AudexError, CheckpointError, InputError
from audex_jax.data.voices import Voice
from audex_jax.engine.loop import Request
from audex_jax.server import protocol
from audex_jax.server.formats import Encoder
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.server.worker import Event, Ticket, Worker
from audex_jax.synthesis.speech import Speech

KEPT_OUTCOMES = 1024
WARM_UP_TEXT = "这句话很难读。1, 2, 3! "  # it takes many tokens for its length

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
                tts.request("Any text.", speaker=voice)
            except InputError as error:
                raise InputError(f"the voice {own}: {error}") from None
        self._engine = tts.engine(limits.batch, online=True)
        self.worker = Worker(self._engine)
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
        ticket = Ticket(await loop.run_in_executor(pool, self._checked, request), deliver)
        self.worker.submit(ticket)
        return Exchange(request, encoder, ticket, events)

    def note(self, exchange: Exchange, outcome: dict[str, Any]) -> None:
        self.outcomes[exchange.id] = outcome
        while len(self.outcomes) > KEPT_OUTCOMES:
            self.outcomes.popitem(last=False)

    def warm_up(self) -> None:
        """Compile for the default options, unguided and guided, in any stored voice."""
        tts, guidance = self.tts, self.tts.guidance
        scales = {tts.settings().get("cfg_scale"), guidance and guidance.guided}
        longest = max(self.voices.values(), key=lambda voice: len(voice.frames), default=None)
        text = (WARM_UP_TEXT * 99)[: tts.config.piece_chars]
        for scale, voice, stream in product(scales, {None, longest}, (False, True)):
            options = {"cfg_scale": scale, "speaker": voice, "split": False}
            self._engine.warm_up(tts.request(text, stream=stream, **options))

    def close(self) -> None:
        self.worker.close()
        for pool in (self._reading, self._cloning):
            pool.shutdown(cancel_futures=True)

    def _checked(self, request: protocol.SpeechRequest) -> Request:
        try:
            streams = request.stream_format is not None
            return self.tts.request(request.text, stream=streams, **request.options)
        except InputError as error:
            raise InputError(str(error).replace(self.tts.name, self.name)) from None
        except CheckpointError as error:  # its message may name the server's own paths
            log.error("%s", error)
            raise AudexError(
                "the model lacks a file that this needs; see the server's log"
            ) from None


def outcome_of(speech: Speech) -> dict[str, Any]:
    asked, sampled = sum(len(piece.prompt_ids) for piece in speech.pieces), len(speech.rows)
    return {
        "stop_reason": speech.stop_reason,
        "finish_reason": "length" if speech.stop_reason.is_cut_off else "stop",
        "flags": speech.flags,
        "seconds": speech.seconds,
        "usage": {"input_tokens": asked, "output_tokens": sampled, "total_tokens": asked + sampled},
    }
