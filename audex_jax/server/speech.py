"""Speech for one text, as a whole file, raw chunks or server-sent events, and for a batch."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from audex_jax import EngineRequest, Speech
from audex_jax.common.errors import AudexError
from audex_jax.server import protocol
from audex_jax.server.formats import AudioFileEncoder, to_base64
from audex_jax.server.protocol import AudioDelivery, SpeechCall, has_clips
from audex_jax.server.refusals import RefusalError, error_json
from audex_jax.server.responses import ResponseParts, finish_reason, sse_event
from audex_jax.server.schemas import BatchBody, SpeechBody
from audex_jax.server.service import Service
from audex_jax.server.worker import Ticket


async def speak(service: Service, document: dict[str, Any]) -> ResponseParts:
    """Answer `POST /v1/audio/speech`."""
    call = await service.run_in_thread(protocol.parse, service, document)
    request = await build_request(service, call)
    request_id = f"speech-{secrets.token_hex(12)}"
    if not call.delivery.is_streamed:
        yield await _speak_whole(service, request, request_id, call.delivery)
        return
    # Closing the stream is what frees its slot when the client goes.
    async with aclosing(_speak_streamed(service, request, request_id, call.delivery)) as parts:
        async for part in parts:
            yield part


async def speak_batch(service: Service, document: dict[str, Any]) -> ResponseParts:
    """Answer `POST /v1/audio/speech/batch`. An item that fails leaves the others."""
    body = BatchBody.parse(document, service.limits)
    service.check_model_name(body.model)
    results = await asyncio.gather(
        *(_speak_batch_item(service, item, body.defaults) for item in body.items)
    )
    failed = sum(result["status"] == "error" for result in results)
    yield JSONResponse(
        {
            "id": f"speech-batch-{secrets.token_hex(12)}",
            "results": [{"index": index, **result} for index, result in enumerate(results)],
            "total": len(results),
            "succeeded": len(results) - failed,
            "failed": failed,
        }
    )


async def build_request(service: Service, call: SpeechCall) -> EngineRequest:
    """Have the model check a call and encode its clips, off the event loop."""
    build = partial(
        service.tts.request, call.text, stream=call.delivery.is_streamed, **call.options
    )
    return await service.run_in_thread(build, encodes_audio=has_clips(call.options))


async def encode_chunks(ticket: Ticket, encoder: AudioFileEncoder) -> AsyncIterator[bytes | str]:
    """Yield a request's text as it is, and its audio as bytes. Some of those may be empty."""
    async for chunk in ticket.chunks():
        if isinstance(chunk, str):
            yield chunk
        else:
            yield await asyncio.to_thread(encoder.encode_chunk, chunk)
    yield await asyncio.to_thread(encoder.encode_chunk, is_last=True)


def outcome_json(speech: Speech, speed: float) -> dict[str, Any]:
    """How a request for speech ended, and what it used."""
    input_tokens = sum(len(piece.prompt_ids) for piece in speech.pieces)
    output_tokens = len(speech.rows)
    return {
        "stop_reason": speech.stop_reason,
        "finish_reason": finish_reason(speech.stop_reason.is_cut_off),
        "flags": speech.flags,
        "seconds": speech.seconds / speed,
        "usage": {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        },
    }


async def _speak_whole(
    service: Service, request: EngineRequest, request_id: str, delivery: AudioDelivery
) -> Response:
    speech = await service.generate(request)
    outcome = outcome_json(speech, delivery.speed)
    service.outcomes[request_id] = outcome
    encoder = delivery.make_encoder(service.tts.sample_rate)
    content = await asyncio.to_thread(encoder.encode_whole, speech.audio)
    headers = _audio_headers(request_id, encoder) | {
        "X-Stop-Reason": speech.stop_reason,
        "X-Flags": ",".join(speech.flags),
        "X-Finish-Reason": outcome["finish_reason"],
    }
    return Response(content, headers=headers, media_type=encoder.media_type)


async def _speak_streamed(
    service: Service, request: EngineRequest, request_id: str, delivery: AudioDelivery
) -> ResponseParts:
    encoder = delivery.make_encoder(service.tts.sample_rate)
    is_sse = delivery.stream_format == "sse"
    headers = _audio_headers(request_id, encoder)
    headers["Content-Type"] = "text/event-stream" if is_sse else encoder.media_type
    has_sent_headers = False
    # This outcome stands if the generator is closed before its end.
    outcome = {"error": error_json(RefusalError("the client has gone", status=499))}
    try:
        with service.worker.submit(request) as ticket:
            async for data in encode_chunks(ticket, encoder):
                assert isinstance(data, bytes)
                if not has_sent_headers:
                    has_sent_headers = True
                    yield headers
                if data:
                    yield _speech_event("delta", audio=to_base64(data)) if is_sse else data
        outcome = outcome_json(ticket.result, delivery.speed)
    except AudexError as error:
        outcome = {"error": error_json(error)}
        can_send_as_event = is_sse and has_sent_headers
        if not can_send_as_event:
            raise
    finally:
        service.outcomes[request_id] = outcome
    if is_sse:
        yield _speech_event("error" if "error" in outcome else "done", **outcome)


async def _speak_batch_item(
    service: Service, item: Any, defaults: dict[str, Any]
) -> dict[str, Any]:
    try:
        document = {"stream": False} | defaults | SpeechBody.collect_fields(item)
        call = await service.run_in_thread(protocol.parse, service, document)
        if call.delivery.is_streamed:
            raise RefusalError("a batch cannot be streamed", "stream")
        request = await build_request(service, call)
        speech = await service.generate(request)
    except AudexError as error:
        return {"status": "error", "error": error_json(error)["message"]}
    encoder = call.delivery.make_encoder(service.tts.sample_rate)
    data = await asyncio.to_thread(encoder.encode_whole, speech.audio)
    return {
        "status": "success",
        "audio_data": to_base64(data),
        "format": encoder.format,
        "media_type": encoder.media_type,
        **outcome_json(speech, call.delivery.speed),
    }


def _audio_headers(request_id: str, encoder: AudioFileEncoder) -> dict[str, str]:
    return {
        "X-Request-Id": request_id,
        "X-Sample-Rate": str(encoder.rate),
        "X-Channels": "1",
        "X-Bit-Depth": "16",
        "Cache-Control": "no-store",
    }


def _speech_event(kind: str, **fields: Any) -> bytes:
    return sse_event({"type": f"speech.audio.{kind}", **fields})
