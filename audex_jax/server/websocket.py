"""Speech for a text that arrives as it is written, in vllm-omni's and sglang-omni's messages."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from audex_jax import Speech
from audex_jax.common.errors import AudexError
from audex_jax.options.schema import Options
from audex_jax.server.bodies import json_object
from audex_jax.server.compat import Compat
from audex_jax.server.formats import AudioFileEncoder
from audex_jax.server.protocol import AudioDelivery, SpeechCall, has_clips, resolve_speech_fields
from audex_jax.server.refusals import RefusalError, error_json
from audex_jax.server.schemas import InputTextMessage, SessionConfigMessage
from audex_jax.server.service import Service
from audex_jax.server.speech import build_request, encode_chunks, outcome_json
from audex_jax.text.splitting import check_unicode, finished_sentences, has_words

MAX_WAITING_SENTENCES = 256


@dataclass(frozen=True)
class SessionSettings:
    """What `session.config` said about all the sentences that follow it."""

    options: Options
    delivery: AudioDelivery
    granularity: str


class SpeechSession:
    """One WebSocket. One task reads the text, and another speaks its sentences in order."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service = service
        self._limits = service.limits
        self._socket = socket
        self._settings: SessionSettings | None = None
        self._unfinished_text = ""
        # None ends an utterance.
        self._sentences = asyncio.Queue[SpeechCall | None](MAX_WAITING_SENTENCES)
        self._sentence_bytes = 0  # of audio that were sent for the sentence being spoken

    async def run(self) -> None:
        """Serve the socket until it is closed, dropped or idle."""
        await self._socket.accept()
        reading = asyncio.create_task(self._read_messages())
        speaking = asyncio.create_task(self._speak_sentences())
        finished = await _race(reading, speaking)
        with suppress(WebSocketDisconnect, TimeoutError):
            for task in finished:
                task.result()

    async def _read_messages(self) -> None:
        while True:
            try:
                message = await self._receive()
                kind = message.pop("type", None)
                if kind == "session.close":
                    break
                await self._handle(kind, message)
            except TimeoutError:
                await self._send_error(RefusalError("no message came in time, so the session ends"))
                break
            except AudexError as error:
                await self._send_error(error)
        await self._sentences.join()
        await self._socket.close()

    async def _receive(self) -> dict[str, Any]:
        """The next message. Raises `TimeoutError` if the client is idle for too long."""
        arrival = asyncio.create_task(self._socket.receive())
        timeout = asyncio.create_task(self._wait_out_idle_time())
        if arrival not in await _race(arrival, timeout):
            raise TimeoutError
        event = arrival.result()
        if event["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return json_object(event.get("text") or event.get("bytes") or "", "the message")

    async def _wait_out_idle_time(self) -> None:
        await self._sentences.join()  # a client is not idle while it is being spoken for
        await asyncio.sleep(self._limits.idle_seconds)

    async def _handle(self, kind: Any, message: dict[str, Any]) -> None:
        if kind == "session.config":
            self._settings = await self._read_settings(message)
        elif self._settings is None:
            raise RefusalError("the first message should be session.config")
        elif kind == "input.text":
            await self._add_text(self._settings, InputTextMessage.model_validate(message).text)
        elif kind == "input.done":
            await self._end_utterance(self._settings)
        else:
            raise RefusalError(f"the type {kind!r:.40} is not supported")

    async def _read_settings(self, message: dict[str, Any]) -> SessionSettings:
        service = self._service
        settings = await service.run_in_thread(_parse_settings, service, message)
        check = partial(
            service.tts.check_options, stream=settings.delivery.is_streamed, **settings.options
        )
        await service.run_in_thread(check, encodes_audio=has_clips(settings.options))
        return settings

    async def _add_text(self, settings: SessionSettings, new_text: str) -> None:
        text = self._unfinished_text + check_unicode(new_text)
        limit = self._limits.text_characters
        if len(text) > limit:
            raise RefusalError(f"over {limit} characters are waiting for a sentence's end")
        if settings.granularity == "none":
            self._unfinished_text = text
            return
        language = settings.options.get("language")
        by_clause = settings.granularity == "clause"
        parts = await self._service.run_in_thread(finished_sentences, text, language, by_clause)
        self._unfinished_text = parts.pop()
        for sentence in parts:
            await self._queue_sentence(settings, sentence)

    async def _end_utterance(self, settings: SessionSettings) -> None:
        await self._queue_sentence(settings, self._unfinished_text)
        self._unfinished_text = ""
        await self._sentences.put(None)

    async def _queue_sentence(self, settings: SessionSettings, text: str) -> None:
        if has_words(text):
            await self._sentences.put(SpeechCall(text.strip(), settings.options, settings.delivery))

    async def _speak_sentences(self) -> None:
        utterance_index = 0
        sentence_index = 0
        while True:
            call = await self._sentences.get()
            if call is None:
                await self._send(
                    "session.done", utterance_index=utterance_index, total_sentences=sentence_index
                )
                utterance_index += 1
                sentence_index = 0
            else:
                await self._speak_sentence(call, utterance_index, sentence_index)
                sentence_index += 1
            self._sentences.task_done()

    async def _speak_sentence(
        self, call: SpeechCall, utterance_index: int, sentence_index: int
    ) -> None:
        position = {"utterance_index": utterance_index, "sentence_index": sentence_index}
        encoder = call.delivery.make_encoder(self._service.tts.sample_rate)
        await self._send(
            "audio.start",
            **position,
            sentence_text=call.text,
            format=encoder.format,
            sample_rate=encoder.rate,
        )
        self._sentence_bytes = 0
        try:
            speech = await self._generate_and_send(call, encoder)
            outcome = {"error": False} | outcome_json(speech, call.delivery.speed)
        except AudexError as error:
            await self._send_error(error)
            outcome = {"error": True}
        await self._send("audio.done", **position, total_bytes=self._sentence_bytes, **outcome)

    async def _generate_and_send(self, call: SpeechCall, encoder: AudioFileEncoder) -> Speech:
        request = await build_request(self._service, call)
        if not call.delivery.is_streamed:
            speech = await self._service.generate(request)
            data = await asyncio.to_thread(encoder.encode_whole, speech.audio)
            await self._send_audio(data)
            return speech
        with self._service.worker.submit(request) as ticket:
            async for chunk in encode_chunks(ticket, encoder):
                assert isinstance(chunk, bytes)
                await self._send_audio(chunk)
        return ticket.result

    async def _send_audio(self, data: bytes) -> None:
        if data:
            async with asyncio.timeout(self._limits.unread_seconds):
                await self._socket.send_bytes(data)
            self._sentence_bytes += len(data)

    async def _send(self, kind: str, **fields: Any) -> None:
        async with asyncio.timeout(self._limits.unread_seconds):
            await self._socket.send_json({"type": kind, **fields})

    async def _send_error(self, error: AudexError) -> None:
        await self._send("error", message=error_json(error)["message"])


def _parse_settings(service: Service, message: dict[str, Any]) -> SessionSettings:
    config = SessionConfigMessage.parse(message, service.limits)
    overrides: dict[str, Any] = {"stream": config.stream_audio}
    if Compat.SGLANG_OMNI in service.compat and "response_format" not in config.model_fields_set:
        overrides["response_format"] = "pcm"
    options, delivery = resolve_speech_fields(service, config.model_copy(update=overrides))
    default_granularity = "none" if Compat.VLLM_OMNI in service.compat else "sentence"
    return SessionSettings(options, delivery, config.split_granularity or default_granularity)


async def _race(*tasks: asyncio.Task[Any]) -> set[asyncio.Task[Any]]:
    """Wait for the first of the tasks to finish, cancel the rest, and return the finished."""
    try:
        finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    return finished
