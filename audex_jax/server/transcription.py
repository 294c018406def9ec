"""OpenAI's transcriptions."""

from fastapi.responses import JSONResponse, PlainTextResponse

from audex_jax import EngineRequest
from audex_jax.server.bodies import FormFields
from audex_jax.server.clips import ClipReader
from audex_jax.server.responses import ResponseParts, finish_reason
from audex_jax.server.schemas import TranscriptionForm
from audex_jax.server.service import Service

DEFAULT_MAX_STEPS = 4096


async def transcribe(service: Service, fields: FormFields) -> ResponseParts:
    """Answer `POST /v1/audio/transcriptions`."""
    form = TranscriptionForm.parse_form(fields, service.limits)
    service.check_model_name(form.model)
    request = await service.run_in_thread(_build_request, service, form, encodes_audio=True)
    transcript = await service.generate(request)
    headers = {"X-Finish-Reason": finish_reason(transcript.stop_reason.is_cut_off)}
    if form.response_format == "text":
        yield PlainTextResponse(transcript.text, headers=headers)
    else:
        yield JSONResponse({"text": transcript.text}, headers=headers)


def _build_request(service: Service, form: TranscriptionForm) -> EngineRequest:
    clip = ClipReader(service.limits).read_clip(form.file, "file")
    options = form.sampling_options()
    options.setdefault("max_steps", DEFAULT_MAX_STEPS)
    return service.tts.transcription_request(clip, **options)
