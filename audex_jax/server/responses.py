"""An exchange's events as a response: a whole file, raw chunks or server-sent events."""

import asyncio
import json
from base64 import b64encode
from typing import Any

import numpy as np
from fastapi import Response
from starlette.types import Receive, Scope, Send

from audex_jax.common.errors import AudexError
from audex_jax.server.refusals import described, response_to
from audex_jax.server.service import Exchange, Service, outcome_of
from audex_jax.server.worker import Event
from audex_jax.synthesis.speech import Speech

NO_SAMPLES = np.zeros(0, np.float32)


class SpeechResponse(Response):
    """However it ends, the request's slot is freed."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        super().__init__()
        self._service, self._exchange = service, exchange
        self._common = {"X-Request-Id": exchange.id, "X-Sample-Rate": str(exchange.encoder.rate)}
        self._common |= {"X-Channels": "1", "X-Bit-Depth": "16", "Cache-Control": "no-store"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_if_dropped() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._exchange.cancel()

        watcher = asyncio.create_task(cancel_if_dropped())
        try:
            # Headers wait for the first event, so that an early failure still has its status.
            first = await self._exchange.events.get()
            if isinstance(first, AudexError):
                await response_to(first)(scope, receive, send)
            elif isinstance(first, Speech):
                await (await self._whole(first))(scope, receive, send)
            else:
                await self._stream(first, send)
        finally:
            watcher.cancel()
            self._exchange.cancel()

    async def _whole(self, speech: Speech) -> Response:
        encoder, outcome = self._exchange.encoder, outcome_of(speech)
        self._service.note(self._exchange, outcome)
        headers = {
            "X-Stop-Reason": outcome["stop_reason"],
            "X-Finish-Reason": outcome["finish_reason"],
        }
        content = await asyncio.to_thread(encoder.whole, speech.audio)
        return Response(content, headers=self._common | headers, media_type=encoder.media_type)

    async def _stream(self, event: Event, send: Send) -> None:
        exchange, encoder = self._exchange, self._exchange.encoder
        is_sse = exchange.request.stream_format == "sse"

        async def write(data: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        async def write_audio(data: bytes) -> None:
            if data:
                await write(_sse("delta", audio=b64encode(data).decode()) if is_sse else data)

        media_type = "text/event-stream" if is_sse else encoder.media_type
        headers = self._common | {"Content-Type": media_type}
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        while isinstance(event, np.ndarray):
            await write_audio(encoder.chunk(event))
            event = await exchange.events.get()
        if isinstance(event, Speech):
            self._service.note(exchange, outcome := outcome_of(event))
            await write_audio(await asyncio.to_thread(encoder.chunk, NO_SAMPLES, True))
            await write(_sse("done", **outcome) if is_sse else b"", is_last=True)
            return
        self._service.note(exchange, outcome := {"error": described(event)[1]})
        # Raw audio has no place for an error. Left unfinished, the body fails at the client.
        if is_sse:
            await write(_sse("error", **outcome), is_last=True)


def _sse(kind: str, **fields: Any) -> bytes:
    name = f"speech.audio.{kind}"
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n".encode()
