"""A response that takes a while to make, and whose making stops when its client goes."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from audex_jax.common.errors import AudexError
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import response_to

# One whole response, or else a stream's headers and then its bytes.
Parts = AsyncGenerator[Response | dict[str, str] | bytes, None]


class LongResponse(Response):
    def __init__(self, parts: Parts, limits: Limits) -> None:
        super().__init__()
        self._parts, self._patience = parts, limits.unread_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_if_dropped() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        sending = asyncio.create_task(self._send(scope, receive, send))
        watcher = asyncio.create_task(cancel_if_dropped())
        try:
            await asyncio.wait([sending])
        finally:
            watcher.cancel()
            sending.cancel()
        if not sending.cancelled():
            sending.result()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            try:  # headers wait for the first part, so that an early failure still has its status
                first = await anext(parts)
            except AudexError as error:
                first = response_to(error)
            if isinstance(first, Response):
                await first(scope, receive, send)
                return
            assert isinstance(first, dict)
            headers = [(name.lower().encode(), value.encode()) for name, value in first.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            # Raw audio has no place for an error. Left unfinished, the body fails at the client.
            with suppress(AudexError, TimeoutError):
                async for data in parts:
                    async with asyncio.timeout(self._patience):
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                await send({"type": "http.response.body", "body": b""})


def sse(fields: dict[str, Any]) -> bytes:
    name = f"event: {fields['type']}\n" if "type" in fields else ""
    return f"{name}data: {json.dumps(fields)}\n\n".encode()
