"""From a validated request for speech to `speak`'s arguments and the form of the response."""

from dataclasses import dataclass
from typing import Any, Literal

from audex_jax.options.schema import NEEDS_WHOLE_AUDIO, Options
from audex_jax.server.bodies import json_object
from audex_jax.server.clips import ClipReader, read_cloning_options
from audex_jax.server.compat import LANGUAGES, OPENAI_MODELS, OPENAI_VOICES, Compat
from audex_jax.server.formats import AudioFileEncoder
from audex_jax.server.refusals import RefusalError
from audex_jax.server.schemas import SpeechBody, SpeechFields
from audex_jax.server.service import Service

StreamFormat = Literal["audio", "sse"]

# Each of vllm-omni's task types needs one of these options.
TASK_REQUIREMENTS = {
    "tts": (),
    "customvoice": (),
    "base": ("ref_audio", "ref_frames", "speaker", "speaker_embedding"),
    "voicedesign": ("instruction",),
}


@dataclass(frozen=True)
class AudioDelivery:
    """The form in which a client wants its audio."""

    response_format: str
    sample_rate: int | None
    speed: float
    stream_format: StreamFormat | None  # None for a whole response

    @property
    def is_streamed(self) -> bool:
        return self.stream_format is not None

    def make_encoder(self, model_rate: int) -> AudioFileEncoder:
        return AudioFileEncoder(self.response_format, model_rate, self.sample_rate, self.speed)


@dataclass(frozen=True)
class SpeechCall:
    """A text, the options of `speak` for it, and how its audio is to be sent."""

    text: str
    options: Options
    delivery: AudioDelivery


def parse(service: Service, document: Any) -> SpeechCall:
    """Validate the JSON of a request for speech, and decode its clips."""
    body = SpeechBody.parse(document, service.limits)
    options, delivery = resolve_speech_fields(service, body)
    return SpeechCall(body.input, options, delivery)


def resolve_speech_fields(service: Service, fields: SpeechFields) -> tuple[Options, AudioDelivery]:
    """The options of `speak` and the delivery that `fields` ask for."""
    service.check_model_name(fields.model)
    options = fields.sampling_options() | _voice_options(service, fields)
    language = fields.language.lower()
    if language != "auto":
        options["language"] = LANGUAGES.get(language, language)
    _check_task(fields.task_type, options)

    delivery = AudioDelivery(
        response_format=fields.response_format.lower(),
        sample_rate=fields.sample_rate,
        speed=fields.speed,
        stream_format=_choose_stream_format(service, fields),
    )
    delivery.make_encoder(service.tts.sample_rate)  # which refuses a format that it cannot write
    if delivery.is_streamed and fields.initial_codec_chunk_frames:
        options["first_chunk_frames"] = fields.initial_codec_chunk_frames
    return options, delivery


def has_clips(options: Options) -> bool:
    """Whether the model may have to encode audio for these options of `speak`."""
    return "ref_audio" in options or "previous_takes" in options


def _voice_options(service: Service, fields: SpeechFields) -> Options:
    tts = service.tts
    reader = ClipReader(
        service.limits,
        codebooks=tts.config.codec.codebooks,
        # sglang-omni's clients send Drama's codes, and no other family's, by codebook.
        codebooks_first=tts.family == "drama" and Compat.SGLANG_OMNI in service.compat,
    )
    cloning_options = read_cloning_options(fields, reader)
    options = service.voices.options_for(fields.voice) | cloning_options
    if fields.x_vector_only_mode:
        if not tts.supports("speaker_embedding"):
            raise RefusalError("x_vector_only_mode needs a model with speaker embeddings")
        options.pop("ref_text", None)
    if fields.instructions:
        options["instruction"] = _parse_instructions(fields.instructions)
    return options


def _parse_instructions(instructions: str | dict[str, Any]) -> str | dict[str, Any]:
    """Prose stays as it is. OpenAI's client takes only a string, so that may hold JSON."""
    if isinstance(instructions, str) and instructions.lstrip().startswith("{"):
        return json_object(instructions, "instructions")
    return instructions


def _choose_stream_format(service: Service, fields: SpeechFields) -> StreamFormat | None:
    if fields.stream_format:
        return fields.stream_format
    if fields.stream:
        return "sse" if Compat.VLLM_OMNI in service.compat else "audio"
    if fields.stream is None and _is_streamed_unasked(service, fields):
        return "audio"
    return None


def _is_streamed_unasked(service: Service, fields: SpeechFields) -> bool:
    """Whether this is PCM for one of OpenAI's clients, which are known by OpenAI's names."""
    if fields.response_format.lower() != "pcm":
        return False
    options = fields.sampling_options()
    if any(options.get(name, off) != off for name, off in NEEDS_WHOLE_AUDIO.items()):
        return False
    model = fields.model or service.name
    names_openai_model = model != service.name and model.startswith(OPENAI_MODELS)
    names_openai_voice = fields.voice in OPENAI_VOICES and fields.voice not in service.voices.names
    return names_openai_model or names_openai_voice


def _check_task(task_type: str, options: Options) -> None:
    required = TASK_REQUIREMENTS.get(task_type.lower())
    if required is None:
        raise RefusalError(f"task_type {task_type!r:.40} is not supported", "task_type")
    if required and not any(name in options for name in required):
        raise RefusalError(f"task_type {task_type} needs {required[0]}", "task_type")
