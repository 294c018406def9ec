"""OpenAI's transcriptions and chat completions."""

import asyncio
import secrets
import time
from base64 import b64encode
from contextlib import suppress
from typing import Any

from fastapi.responses import JSONResponse, PlainTextResponse

from audex_jax.common.errors import AudexError
from audex_jax.engine.loop import EngineRequest
from audex_jax.server import protocol
from audex_jax.server.clips import Inline
from audex_jax.server.formats import AudioFileEncoder
from audex_jax.server.refusals import RefusalError, described, typed
from audex_jax.server.responses import Parts, sse
from audex_jax.server.service import Service
from audex_jax.server.speech import encoded
from audex_jax.synthesis.chat import Reply

TRANSCRIPTION_FIELDS = ("file", "model", "language", "response_format", *protocol.SAMPLING)
CHAT = ("messages", "model", "modalities", "audio", "stream", "stream_options", "user")
CHAT_FIELDS = (*CHAT, *protocol.SAMPLING)
TRANSCRIPT_STEPS = 4096


async def transcribe(service: Service, form: dict[str, Any]) -> Parts:
    fields = protocol.fields_of({k: v or None for k, v in form.items()}, TRANSCRIPTION_FIELDS)
    service.check_name(typed(fields, "model", str))
    if (kind := typed(fields, "response_format", str, "json")) not in ("json", "text"):
        raise RefusalError("response_format should be json or text", "response_format")
    if not isinstance(fields.get("file"), bytes):
        raise RefusalError("file should be an uploaded audio file", "file")
    options = protocol.sampling_of({name: _number(own) for name, own in fields.items()})
    options.setdefault("max_steps", TRANSCRIPT_STEPS)

    def checked() -> EngineRequest:
        clip = Inline(service.limits).clip(fields["file"], "file")
        return service.tts.transcription_request(clip, **options)

    transcript = await service.result_of(await service.prepare(checked, encodes=True))
    headers = {"X-Finish-Reason": "length" if transcript.stop_reason.is_cut_off else "stop"}
    if kind == "text":
        yield PlainTextResponse(transcript.text, headers=headers)
    else:
        yield JSONResponse({"text": transcript.text}, headers=headers)


async def chat(service: Service, document: dict[str, Any]) -> Parts:
    fields = protocol.fields_of(document, CHAT_FIELDS)
    request, encoder = await service.prepare(_checked_chat, service, fields, encodes=True)
    common = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
    common["model"] = service.name

    def completion(kind: str, reply: Reply | None = None, **choice: Any) -> dict[str, Any]:
        ending = reply and ("length" if _is_cut_off(reply) else "stop")
        choices = [{"index": 0, "finish_reason": ending, **choice}]
        return common | {"object": kind, "choices": choices} | (_summary(reply) if reply else {})

    def audio(data: bytes, **others: Any) -> dict[str, Any]:
        return {"audio": {"id": common["id"], "data": b64encode(data).decode(), **others}}

    if not fields.get("stream"):
        reply = await service.result_of(request)
        message = {"role": "assistant", "content": reply.text, "reasoning": reply.reasoning or None}
        if encoder:
            data = await asyncio.to_thread(encoder.whole, reply.speech.audio)
            message |= audio(data, transcript=reply.text, expires_at=0)
        yield JSONResponse(completion("chat.completion", reply, message=message))
        return
    yield {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
    kind = "chat.completion.chunk"
    yield sse(completion(kind, delta={"role": "assistant"}))
    try:
        with service.worker.submit(request) as ticket:
            async for own in encoded(ticket, encoder) if encoder else ticket.chunks():
                if len(own):
                    delta = audio(own) if isinstance(own, bytes) else {"content": own}
                    yield sse(completion(kind, delta=delta))
        yield sse(completion(kind, ticket.result, delta={}))
    except AudexError as error:
        yield sse({"error": described(error)[1]})
    yield b"data: [DONE]\n\n"


def _checked_chat(
    service: Service, fields: dict[str, Any]
) -> tuple[EngineRequest, AudioFileEncoder | None]:
    service.check_name(typed(fields, "model", str))
    messages, limits = typed(fields, "messages", list, []), service.limits
    if not 0 < len(messages) <= limits.messages:
        raise RefusalError(f"messages should list from 1 to {limits.messages}", "messages")
    modalities = typed(fields, "modalities", list, ["text"])
    if not all(own in ("text", "audio") for own in modalities):
        raise RefusalError("modalities may be text and audio", "modalities")
    speak: Any = False
    encoder, inline, streams = None, Inline(limits), typed(fields, "stream", bool, False)
    if "audio" in modalities:
        audio = dict(typed(fields, "audio", dict, {}))
        kind = str(audio.pop("format", "wav")).replace("pcm16", "pcm")
        audio |= {"input": "Any text.", "response_format": kind, "stream": streams}
        asked = protocol.parse(service, audio)
        speak, encoder = asked.options, asked.encoder(service.tts.sample_rate)
    turns = [_message(own, inline) for own in messages]
    options = protocol.sampling_of(fields)
    return service.tts.chat_request(turns, speak=speak, stream=streams, **options), encoder


def _message(message: Any, inline: Inline) -> dict[str, Any]:
    """Built anew, so that no string of the caller's can reach the API as a clip's path."""

    def part(given: Any) -> Any:
        match given:
            case str(text) | {"type": "text", "text": str(text)}:
                return text
            case {"input_audio": {"data": data}} | {"audio_url": {"url": data}}:
                return {"audio": inline.clip(data, "messages")}
        raise RefusalError("content may hold text, input_audio and audio_url", "messages")

    if not isinstance(message, dict):
        raise RefusalError("each of messages should be a JSON object", "messages")
    parts = content if isinstance(content := message.get("content"), list) else [content]
    return {"role": message.get("role"), "content": list(map(part, parts))}


def _is_cut_off(reply: Reply) -> bool:
    return any(own.stop_reason.is_cut_off for own in (reply, reply.speech) if own)


def _summary(reply: Reply) -> dict[str, Any]:
    asked, sampled = len(reply.prompt_ids), len(reply.token_ids)
    usage = {"prompt_tokens": asked, "completion_tokens": sampled, "total_tokens": asked + sampled}
    return {"usage": usage, "transcripts": reply.transcripts}


def _number(field: Any) -> Any:
    """A form's fields are all text."""
    for kind in (int, float) if isinstance(field, str) else ():
        with suppress(ValueError):
            return kind(field)
    return field
