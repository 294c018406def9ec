"""A request's body, within the limits on its size and its time."""

import asyncio
import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError


async def read_body(request: Request, limits: Limits) -> bytes:
    too_large = RefusalError(
        f"the body is over the limit of {limits.body_bytes:,} bytes", status=413
    )
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.body_bytes:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise RefusalError("the body did not arrive in time", status=408) from None
    return bytes(body)


def json_object(body: str | bytes, what: str = "the body") -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RefusalError(f"{what} should be a JSON object")
    return document


async def read_json(request: Request, limits: Limits) -> dict[str, Any]:
    return await asyncio.to_thread(json_object, await read_body(request, limits))


async def read_form(request: Request, limits: Limits) -> dict[str, Any]:
    """Each field as text, or as bytes if it is a file. A file's name is never used."""
    body = await read_body(request, limits)

    async def chunks() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await MultiPartParser(request.headers, chunks(), max_files=1, max_fields=32).parse()
    except (MultiPartException, KeyError, ValueError) as error:
        raise RefusalError(f"the body should be multipart/form-data: {error}") from None
    try:
        return {k: await v.read() if isinstance(v, UploadFile) else v for k, v in form.items()}
    finally:
        await form.close()
