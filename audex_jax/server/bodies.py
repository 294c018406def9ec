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

FormFields = dict[str, str | bytes]


async def read_body(request: Request, limits: Limits) -> bytes:
    """The body's bytes. One that is too large or too slow is refused before it has all come."""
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
    """Decode a JSON object. A refusal calls it `what`."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RefusalError(f"{what} should be a JSON object")
    return document


async def read_json(request: Request, limits: Limits) -> dict[str, Any]:
    """The JSON object in the body."""
    body = await read_body(request, limits)
    return await asyncio.to_thread(json_object, body)


async def read_form(request: Request, limits: Limits) -> FormFields:
    """A multipart form's fields: text, or the bytes of a file. A file's name is never used."""
    body = await read_body(request, limits)

    async def chunks() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await MultiPartParser(request.headers, chunks(), max_files=1, max_fields=32).parse()
    except (MultiPartException, KeyError, ValueError) as error:
        raise RefusalError(f"the body should be multipart/form-data: {error}") from None
    fields: FormFields = {}
    try:
        for name, value in form.items():
            fields[name] = await value.read() if isinstance(value, UploadFile) else value
    finally:
        await form.close()
    return fields
