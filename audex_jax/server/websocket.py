"""Speech for a text that arrives as it is written, in vllm-omni's and sglang-omni's messages."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from audex_jax.common.errors import AudexError
from audex_jax.server import protocol
from audex_jax.server.bodies import json_object
from audex_jax.server.compat import Compat
from audex_jax.server.refusals import RefusalError, described, typed
from audex_jax.server.service import Service
from audex_jax.server.speech import checked, encoded, outcome_of
from audex_jax.text.splitting import check_unicode, finished_sentences, has_words

GRANULARITIES = ("none", "sentence", "clause")
WAITING_SENTENCES = 256
Sentence = protocol.SpeechBody | None  # None ends an utterance


@dataclass(frozen=True)
class Config:
    request: protocol.SpeechBody
    granularity: str


class Connection:
    """One task reads the text, and another speaks its sentences in order."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service, self._socket = service, socket
        self._sentences = asyncio.Queue[Sentence](WAITING_SENTENCES)
        self._config: Config | None = None
        self._text = ""

    async def run(self) -> None:
        await self._socket.accept()
        tasks = [asyncio.create_task(work) for work in (self._read(), self._speak())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        with suppress(WebSocketDisconnect, TimeoutError):
            for task in done:
                task.result()

    async def _read(self) -> None:
        while True:
            try:
                message = await self._receive()
                if message.get("type") == "session.close":
                    break
                await self._handle(message)
            except TimeoutError:
                await self._refuse(RefusalError("no message came in time, so the session ends"))
                break
            except AudexError as error:
                await self._refuse(error)
        await self._sentences.join()
        await self._socket.close()

    async def _receive(self) -> dict[str, Any]:
        """The client is idle only while nothing is being spoken for it."""

        async def idle() -> None:
            await self._sentences.join()
            await asyncio.sleep(self._service.limits.idle_seconds)

        waits = [
            arrival := asyncio.create_task(self._socket.receive()),
            asyncio.create_task(idle()),
        ]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in waits:
                task.cancel()
        if arrival not in done:
            raise TimeoutError
        if (message := arrival.result())["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return json_object(message.get("text") or message.get("bytes") or "", "the message")

    async def _handle(self, message: dict[str, Any]) -> None:
        kind, service = message.pop("type", None), self._service
        if kind == "session.config":
            self._config = await self._configured(message)
        elif not (config := self._config):
            raise RefusalError("the first message should be session.config")
        elif kind == "input.text":
            text = self._text + check_unicode(typed(message, "text", str, ""))
            if len(text) > (most := service.limits.text_characters):
                raise RefusalError(f"over {most} characters are waiting for a sentence's end")
            parts = [text]
            if config.granularity != "none":
                rules = (config.request.options.get("language"), config.granularity == "clause")
                parts = await service.prepare(finished_sentences, text, *rules)
            self._text = parts.pop()
            await self._queue(config, parts)
        elif kind == "input.done":
            last, self._text = self._text, ""
            await self._queue(config, [last])
            await self._sentences.put(None)
        else:
            raise RefusalError(f"the type {kind!r:.40} is not supported")

    async def _configured(self, message: dict[str, Any]) -> Config:
        service, fields = self._service, {k: v for k, v in message.items() if v is not None}
        usual = "none" if Compat.VLLM_OMNI in service.compat else "sentence"
        if (granularity := fields.pop("split_granularity", usual)) not in GRANULARITIES:
            raise RefusalError(f"split_granularity should be one of {', '.join(GRANULARITIES)}")
        fields |= {"input": "Any text.", "stream": fields.pop("stream_audio", False)}
        fields.setdefault(
            "response_format", "pcm" if Compat.SGLANG_OMNI in service.compat else "wav"
        )
        request = await service.prepare(protocol.parse, service, fields)
        await checked(service, request)
        return Config(request, granularity)

    async def _queue(self, config: Config, texts: list[str]) -> None:
        for text in filter(has_words, texts):
            await self._sentences.put(replace(config.request, text=text.strip()))

    async def _speak(self) -> None:
        utterance = count = 0
        while True:
            if asked := await self._sentences.get():
                await self._say(asked, {"utterance_index": utterance, "sentence_index": count})
                count += 1
            else:
                await self._send("session.done", utterance_index=utterance, total_sentences=count)
                utterance, count = utterance + 1, 0
            self._sentences.task_done()

    async def _say(self, asked: protocol.SpeechBody, place: dict[str, Any]) -> None:
        service, sent = self._service, 0
        encoder = asked.encoder(service.tts.sample_rate)
        audio = {"format": encoder.name, "sample_rate": encoder.rate}
        await self._send("audio.start", **place, sentence_text=asked.text, **audio)
        try:
            request = await checked(service, asked)
            if asked.stream_format:
                with service.worker.submit(request) as ticket:
                    async for data in encoded(ticket, encoder):
                        sent += await self._send_audio(data)
                speech = ticket.result
            else:
                speech = await service.result_of(request)
                sent = await self._send_audio(await asyncio.to_thread(encoder.whole, speech.audio))
            outcome = {"error": False} | outcome_of(speech, asked.speed)
        except AudexError as error:
            await self._refuse(error)
            outcome = {"error": True}
        await self._send("audio.done", **place, total_bytes=sent, **outcome)

    async def _send_audio(self, data: Any) -> int:
        if data:
            async with asyncio.timeout(self._service.limits.unread_seconds):
                await self._socket.send_bytes(data)
        return len(data)

    async def _send(self, kind: str, **fields: Any) -> None:
        async with asyncio.timeout(self._service.limits.unread_seconds):
            await self._socket.send_json({"type": kind, **fields})

    async def _refuse(self, error: AudexError) -> None:
        await self._send("error", message=described(error)[1]["message"])
