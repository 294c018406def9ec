"""Speech for one text, as a whole file, raw chunks or server-sent events, and for a batch."""

import asyncio
import secrets
from base64 import b64encode
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from audex_jax.common.errors import AudexError
from audex_jax.engine.loop import EngineRequest
from audex_jax.server import protocol
from audex_jax.server.formats import AudioFileEncoder
from audex_jax.server.refusals import RefusalError, described, typed
from audex_jax.server.responses import Parts, sse
from audex_jax.server.service import Service
from audex_jax.server.worker import Ticket
from audex_jax.synthesis.speech import Speech


async def checked(service: Service, asked: protocol.SpeechBody) -> EngineRequest:
    streams = asked.stream_format is not None
    make = partial(service.tts.request, asked.text, stream=streams, **asked.options)
    encodes = "ref_audio" in asked.options or "previous_takes" in asked.options
    return await service.prepare(make, encodes=encodes)


async def encoded(ticket: Ticket, encoder: AudioFileEncoder) -> AsyncIterator[bytes | str]:
    """A request's text as it is, and its audio as bytes. Some of those may be empty."""
    async for chunk in ticket.chunks():
        yield chunk if isinstance(chunk, str) else await asyncio.to_thread(encoder.chunk, chunk)
    yield await asyncio.to_thread(encoder.chunk, is_last=True)


def outcome_of(speech: Speech, speed: float) -> dict[str, Any]:
    asked, sampled = sum(len(piece.prompt_ids) for piece in speech.pieces), len(speech.rows)
    return {
        "stop_reason": speech.stop_reason,
        "finish_reason": "length" if speech.stop_reason.is_cut_off else "stop",
        "flags": speech.flags,
        "seconds": speech.seconds / speed,
        "usage": {"input_tokens": asked, "output_tokens": sampled, "total_tokens": asked + sampled},
    }


async def speak(service: Service, document: dict[str, Any]) -> Parts:
    asked = await service.prepare(protocol.parse, service, document)
    request, encoder = await checked(service, asked), asked.encoder(service.tts.sample_rate)
    request_id, is_sse = f"speech-{secrets.token_hex(12)}", asked.stream_format == "sse"
    headers = {"X-Request-Id": request_id, "X-Sample-Rate": str(encoder.rate), "X-Channels": "1"}
    headers |= {"X-Bit-Depth": "16", "Cache-Control": "no-store"}
    if not asked.stream_format:
        speech = await service.result_of(request)
        service.note(request_id, outcome := outcome_of(speech, asked.speed))
        headers |= {"X-Stop-Reason": speech.stop_reason, "X-Flags": ",".join(speech.flags)}
        headers["X-Finish-Reason"] = outcome["finish_reason"]
        content = await asyncio.to_thread(encoder.whole, speech.audio)
        yield Response(content, headers=headers, media_type=encoder.media_type)
        return
    outcome = {"error": described(RefusalError("the client has gone", status=499))[1]}
    has_begun = False
    try:
        with service.worker.submit(request) as ticket:
            async for data in encoded(ticket, encoder):
                assert isinstance(data, bytes)
                if not has_begun:
                    kind, has_begun = "text/event-stream" if is_sse else encoder.media_type, True
                    yield headers | {"Content-Type": kind}
                if data:
                    yield _event("delta", audio=b64encode(data).decode()) if is_sse else data
        outcome = outcome_of(ticket.result, asked.speed)
    except AudexError as error:
        outcome = {"error": described(error)[1]}
        if not (is_sse and has_begun):
            raise
    finally:
        service.note(request_id, outcome)
    if is_sse:
        yield _event("error" if "error" in outcome else "done", **outcome)


async def speak_batch(service: Service, document: dict[str, Any]) -> Parts:
    """The fields beside `items` are their defaults. An item that fails leaves the others."""
    items, most = typed(document, "items", list, []), service.limits.batch_items
    if not 0 < len(items) <= most:
        raise RefusalError(f"items should list from 1 to {most} requests", "items")
    shared = protocol.fields_of(document | {"items": None}, protocol.FIELDS)
    service.check_name(typed(shared, "model", str))

    async def result(item: Any) -> dict[str, Any]:
        try:
            fields = {"stream": False} | shared | protocol.fields_of(item, protocol.FIELDS)
            asked = await service.prepare(protocol.parse, service, fields)
            if asked.stream_format:
                raise RefusalError("a batch cannot be streamed", "stream")
            speech = await service.result_of(await checked(service, asked))
        except AudexError as error:
            return {"status": "error", "error": described(error)[1]["message"]}
        encoder = asked.encoder(service.tts.sample_rate)
        data = b64encode(await asyncio.to_thread(encoder.whole, speech.audio)).decode()
        audio = {"audio_data": data, "format": encoder.name, "media_type": encoder.media_type}
        return {"status": "success", **audio, **outcome_of(speech, asked.speed)}

    results = await asyncio.gather(*map(result, items))
    failed = sum(own["status"] == "error" for own in results)
    yield JSONResponse(
        {
            "id": f"speech-batch-{secrets.token_hex(12)}",
            "results": [{"index": index} | own for index, own in enumerate(results)],
            "total": len(results),
            "succeeded": len(results) - failed,
            "failed": failed,
        }
    )


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": f"speech.audio.{kind}", **fields})
