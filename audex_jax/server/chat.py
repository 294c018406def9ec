"""OpenAI's chat completions."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse

from audex_jax import EngineRequest, Reply
from audex_jax.common.errors import AudexError
from audex_jax.options.schema import Options
from audex_jax.server.clips import ClipReader
from audex_jax.server.formats import AudioFileEncoder, to_base64
from audex_jax.server.protocol import resolve_speech_fields
from audex_jax.server.refusals import RefusalError, error_json
from audex_jax.server.responses import ResponseParts, finish_reason, sse_event
from audex_jax.server.schemas import ChatAudio, ChatBody, ChatMessage
from audex_jax.server.service import Service
from audex_jax.server.speech import encode_chunks


@dataclass(frozen=True)
class ChatCompletion:
    """Writes the JSON of one completion, whole or in chunks, which all have the same id."""

    model: str
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole_json(self, message: dict[str, Any], reply: Reply) -> dict[str, Any]:
        return self._json("chat.completion", {"message": message}, reply)

    def chunk_event(self, delta: dict[str, Any], reply: Reply | None = None) -> bytes:
        """A server-sent event. The last one has the `reply`."""
        return sse_event(self._json("chat.completion.chunk", {"delta": delta}, reply))

    def audio_json(self, data: bytes) -> dict[str, Any]:
        return {"id": self.id, "data": to_base64(data)}

    def _json(self, kind: str, content: dict[str, Any], reply: Reply | None) -> dict[str, Any]:
        choice = {"index": 0, "finish_reason": None, **content}
        document = {
            "id": self.id,
            "created": self.created,
            "model": self.model,
            "object": kind,
            "choices": [choice],
        }
        if reply is not None:
            choice["finish_reason"] = finish_reason(_is_cut_off(reply))
            document["usage"] = _usage_json(reply)
            document["transcripts"] = reply.transcripts
        return document


async def complete(service: Service, document: dict[str, Any]) -> ResponseParts:
    """Answer `POST /v1/chat/completions`."""
    body = await service.run_in_thread(ChatBody.parse, document, service.limits)
    service.check_model_name(body.model)
    request, encoder = await service.run_in_thread(
        _build_request, service, body, encodes_audio=True
    )
    completion = ChatCompletion(service.name)
    if not body.stream:
        reply = await service.generate(request)
        yield await _whole_response(completion, reply, encoder)
        return

    yield {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
    yield completion.chunk_event({"role": "assistant"})
    try:
        with service.worker.submit(request) as ticket:
            chunks = encode_chunks(ticket, encoder) if encoder else ticket.chunks()
            async for chunk in chunks:
                if len(chunk) == 0:
                    continue
                if isinstance(chunk, bytes):
                    yield completion.chunk_event({"audio": completion.audio_json(chunk)})
                else:
                    yield completion.chunk_event({"content": chunk})
        yield completion.chunk_event({}, ticket.result)
    except AudexError as error:
        yield sse_event({"error": error_json(error)})
    yield b"data: [DONE]\n\n"


async def _whole_response(
    completion: ChatCompletion, reply: Reply, encoder: AudioFileEncoder | None
) -> JSONResponse:
    message: dict[str, Any] = {
        "role": "assistant",
        "content": reply.text,
        "reasoning": reply.reasoning or None,
    }
    if encoder:
        assert reply.speech is not None
        data = await asyncio.to_thread(encoder.encode_whole, reply.speech.audio)
        message["audio"] = completion.audio_json(data) | {"transcript": reply.text, "expires_at": 0}
    return JSONResponse(completion.whole_json(message, reply))


def _build_request(
    service: Service, body: ChatBody
) -> tuple[EngineRequest, AudioFileEncoder | None]:
    """The engine's request, and an encoder if the answer is to be spoken."""
    speak: Options | bool = False
    encoder = None
    if "audio" in body.modalities:
        audio = ChatAudio.parse(body.audio, service.limits)
        audio_format = "pcm" if audio.format == "pcm16" else audio.format
        fields = audio.model_copy(update={"response_format": audio_format, "stream": body.stream})
        speak, delivery = resolve_speech_fields(service, fields)
        encoder = delivery.make_encoder(service.tts.sample_rate)
    reader = ClipReader(service.limits)
    messages = [_read_message(message, reader) for message in body.messages]
    options = body.sampling_options()
    return service.tts.chat_request(messages, speak=speak, stream=body.stream, **options), encoder


def _read_message(message: ChatMessage, reader: ClipReader) -> dict[str, Any]:
    """The message as `TTS.chat` takes it.

    It is built anew, so that no string of the caller's can reach the API as a clip's path.
    """
    parts = message.content if isinstance(message.content, list) else [message.content]
    return {"role": message.role, "content": [_read_part(part, reader) for part in parts]}


def _read_part(part: Any, reader: ClipReader) -> str | dict[str, Any]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"input_audio": {"data": data}} | {"audio_url": {"url": data}}:
            return {"audio": reader.read_clip(data, "messages")}
    raise RefusalError("content may hold text, input_audio and audio_url", "messages")


def _is_cut_off(reply: Reply) -> bool:
    """Whether the answer's text or its audio was."""
    if reply.speech is not None and reply.speech.stop_reason.is_cut_off:
        return True
    return reply.stop_reason.is_cut_off


def _usage_json(reply: Reply) -> dict[str, int]:
    prompt_tokens = len(reply.prompt_ids)
    completion_tokens = len(reply.token_ids)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
