"""The routes."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from audex_jax.common.errors import AudexError
from audex_jax.server import listening, speech, uploads
from audex_jax.server.bodies import read_form, read_json
from audex_jax.server.compat import OPENAI_MODELS, Compat
from audex_jax.server.gate import RequestGuard
from audex_jax.server.refusals import RefusalError, response_to
from audex_jax.server.responses import LongResponse
from audex_jax.server.service import Service
from audex_jax.server.websocket import Connection

PAGE = Path(__file__).with_name("page.html")


def make_app(service: Service, api_key: str | None) -> FastAPI:
    app, started = FastAPI(openapi_url=None), int(time.time())
    tts, limits = service.tts, service.limits
    app.add_middleware(RequestGuard, api_key=api_key, queue=limits.queue)

    @app.exception_handler(AudexError)
    async def refuse(request: Request, error: AudexError) -> Response:
        return response_to(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return response_to(RefusalError(error.detail, status=error.status_code))

    @app.post("/v1/audio/speech")
    async def speak(request: Request) -> Response:
        return LongResponse(speech.speak(service, await read_json(request, limits)), limits)

    @app.post("/v1/audio/speech/batch")
    async def speak_batch(request: Request) -> Response:
        return LongResponse(speech.speak_batch(service, await read_json(request, limits)), limits)

    @app.websocket("/v1/audio/speech/stream")
    async def speak_as_written(socket: WebSocket) -> None:
        await Connection(service, socket).run()

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return LongResponse(listening.transcribe(service, await read_form(request, limits)), limits)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return LongResponse(listening.chat(service, await read_json(request, limits)), limits)

    @app.get("/v1/audio/speech/{request_id}")
    async def outcome(request_id: str) -> dict[str, Any]:
        if request_id not in service.outcomes:
            raise RefusalError("no request of that id has finished lately", status=404)
        return {"id": request_id, **service.outcomes[request_id]}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(service.name)]}

    @app.get("/v1/audio/models")
    async def speech_models() -> dict[str, Any]:
        names = dict.fromkeys((service.name, *OPENAI_MODELS))
        return {"models": [{"id": name, "name": name} for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "audex-jax",
            "family": tts.family,
            "revision": tts.revision,
            "sample_rate": tts.sample_rate,
            "guidance": tts.guidance,
            "can_clone": tts.supports("ref_audio"),
            "defaults": tts.settings(),
            "limits": limits,
        }

    @app.get("/v1/audio/voices")
    async def voices() -> dict[str, Any]:
        names, as_objects = service.voices.names, Compat.OPEN_WEBUI in service.compat
        listed = {"voices": [{"id": own, "name": own} if as_objects else own for own in names]}
        uploaded = [{"name": k, "ref_text": v.text} for k, v in service.voices.uploaded.items()]
        is_expected = uploaded or Compat.VLLM_OMNI in service.compat
        return listed | ({"uploaded_voices": uploaded} if is_expected else {})

    @app.post("/v1/audio/voices")
    async def upload_voice(request: Request) -> dict[str, Any]:
        form = await read_form(request, limits)
        return await service.prepare(uploads.upload, service, form, encodes=True)

    @app.delete("/v1/audio/voices/{name}")
    async def delete_voice(name: str) -> dict[str, Any]:
        await service.prepare(service.voices.delete, name)
        return {"success": True}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", **service.worker.load}

    @app.get("/")
    async def page() -> Response:
        return FileResponse(PAGE)

    @app.get("/page.js")
    async def script() -> Response:
        return FileResponse(PAGE.with_suffix(".js"), media_type="text/javascript")

    return app
