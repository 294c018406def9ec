"""The routes."""

import asyncio
import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from audex_jax.common.errors import AudexError
from audex_jax.server.gate import Gate
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError, response_to
from audex_jax.server.responses import SpeechResponse
from audex_jax.server.service import Service
from audex_jax.server.voices import DEFAULT_VOICE

PAGE = Path(__file__).with_name("page.html")


def make_app(service: Service, api_key: str | None) -> FastAPI:
    app, tts, started = FastAPI(openapi_url=None), service.tts, int(time.time())
    app.add_middleware(Gate, api_key=api_key, queue=service.limits.queue)

    @app.exception_handler(AudexError)
    async def refuse(request: Request, error: AudexError) -> Response:
        return response_to(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return response_to(RefusalError(error.detail, status=error.status_code))

    @app.post("/v1/audio/speech")
    async def speech(request: Request) -> Response:
        return SpeechResponse(service, await service.begin(await _body(request, service.limits)))

    @app.get("/v1/audio/speech/{request_id}")
    async def outcome(request_id: str) -> dict[str, Any]:
        if request_id not in service.outcomes:
            raise RefusalError("no request of that id has finished lately", status=404)
        return {"id": request_id, **service.outcomes[request_id]}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(service.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise RefusalError(f"this server has {service.name}", "model", 404, "model_not_found")
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "audex-jax",
            "family": tts.family,
            "sample_rate": tts.sample_rate,
            "guidance": tts.guidance,
            "defaults": tts.settings(),
            "limits": service.limits,
        }

    @app.get("/v1/audio/voices")
    async def voices() -> dict[str, Any]:
        return {"voices": [DEFAULT_VOICE, *service.voices]}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", **service.worker.load}

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(PAGE.read_bytes())

    return app


async def _body(request: Request, limits: Limits) -> bytes:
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
