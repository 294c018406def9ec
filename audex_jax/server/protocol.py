"""From a request's JSON to `speak`'s arguments, in OpenAI's, vllm-omni's and sglang-omni's words.

Only the fields named here get through, and none of them can be a path.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from audex_jax.options.schema import MAX_COUNT, SCALARS, Number, Options, suggestion
from audex_jax.server.bodies import json_object
from audex_jax.server.clips import Inline
from audex_jax.server.compat import LANGUAGES, OPENAI_MODELS, OPENAI_VOICES, Compat
from audex_jax.server.formats import AudioFileEncoder
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError, typed
from audex_jax.server.service import Service
from audex_jax.server.voices import is_default
from audex_jax.synthesis.requests import NEEDS_WHOLE_AUDIO

SYNONYMS = {
    "max_new_tokens": "max_steps",
    "max_tokens": "max_steps",
    "max_completion_tokens": "max_steps",
    "max_decode_steps": "max_steps",
    "min_tokens": "min_steps",
    "cfg": "cfg_scale",
    "speaker": "voice",
    "instruct": "instructions",
    "lang_code": "language",
}
SAMPLING = tuple(name for name in SCALARS if name != "best_of")  # that one needs a judge
CLONING = ("ref_audio", "ref_text", "ref_words", "references", "speaker_embedding")
DELIVERY = ("response_format", "sample_rate", "stream", "stream_format", "speed")
SPEECH = ("model", "input", "voice", "instructions", "language", "task_type", "previous_takes")
ONLY_OFF = ("non_streaming_mode", "word_timestamps")
FIELDS = (*SPEECH, *SAMPLING, *CLONING, *DELIVERY, *ONLY_OFF)
FIELDS += ("initial_codec_chunk_frames", "x_vector_only_mode")
# What each of vllm-omni's task types cannot do without.
TASK_NEEDS = {
    "tts": (),
    "customvoice": (),
    "base": ("ref_audio", "ref_frames", "speaker", "speaker_embedding"),
    "voicedesign": ("instruction",),
}


@dataclass(frozen=True)
class SpeechBody:
    text: str
    options: Options
    response_format: str
    sample_rate: int | None
    speed: float
    stream_format: str | None  # None for a whole response

    def encoder(self, own_rate: int) -> AudioFileEncoder:
        return AudioFileEncoder(self.response_format, own_rate, self.sample_rate, self.speed)


def parse(service: Service, document: Any) -> SpeechBody:
    fields = fields_of(document, FIELDS)
    service.check_name(typed(fields, "model", str))
    if "input" not in fields:
        raise RefusalError("input is missing", "input")
    _check_limits(fields, service.limits)
    options = sampling_of(fields) | _voice_of(service, fields)
    if (language := typed(fields, "language", str, "auto").lower()) != "auto":
        options["language"] = LANGUAGES.get(language, language)
    _check_task(typed(fields, "task_type", str, "tts"), options)
    if (rate := fields.get("sample_rate")) is not None:
        rate = Number(int, 8_000, 192_000).check("sample_rate", rate)
    speed = Number(float, 0.25, 4).check("speed", fields.get("speed", 1))
    kind = typed(fields, "response_format", str, "wav").lower()
    name, streamed = "initial_codec_chunk_frames", _stream_format(service, fields, kind)
    if (frames := Number(int, 0, MAX_COUNT).check(name, fields.get(name, 0))) and streamed:
        options["first_chunk_frames"] = frames
    request = SpeechBody(typed(fields, "input", str), options, kind, rate, speed, streamed)
    request.encoder(service.tts.sample_rate)  # which refuses a format that it cannot write
    return request


def sampling_of(fields: Mapping[str, Any]) -> Options:
    options = {name: fields[name] for name in SAMPLING if name in fields}
    return options | {"top_k": 0} if options.get("top_k") == -1 else options  # vLLM's "off"


def fields_of(document: Any, known: Collection[str]) -> dict[str, Any]:
    """Those that are set, under our names, wherever the request nests them."""
    fields: dict[str, Any] = {}
    for spelled, value in _flattened(document):
        name = SYNONYMS.get(spelled, spelled)
        if value is None:
            continue
        if name not in known:
            raise RefusalError(
                f"the field {spelled!r:.60} is not supported{suggestion(spelled[:60], known)}",
                spelled,
            )
        # OpenAI's client always sends a voice, so its default gives way to `speaker`.
        if name in fields and fields[name] != value and not is_default(fields[name]):
            if is_default(value):
                continue
            raise RefusalError(f"{name} is given twice, with different values", spelled)
        fields[name] = value
    return fields


def _voice_of(service: Service, fields: Mapping[str, Any]) -> Options:
    tts = service.tts
    is_by_codebook = tts.family == "drama" and Compat.SGLANG_OMNI in service.compat
    inline = Inline(service.limits, tts.config.codec.codebooks, is_by_codebook).voice(fields)
    options = service.voices.options_for(fields.get("voice", "")) | inline
    if typed(fields, "x_vector_only_mode", bool):
        if not tts.supports("speaker_embedding"):
            raise RefusalError("x_vector_only_mode needs a model with speaker embeddings")
        options.pop("ref_text", None)
    if fields.get("instructions"):
        given = typed(fields, "instructions", str | dict)
        is_json = isinstance(given, str) and given.lstrip().startswith("{")
        options["instruction"] = json_object(given, "instructions") if is_json else given
    return options


def _check_limits(fields: Mapping[str, Any], limits: Limits) -> None:
    most = limits.text_characters
    for name in ("input", "instructions", "ref_text"):
        if (size := len(str(fields.get(name, "")))) > most:
            raise RefusalError(f"{name} has {size} characters; the limit is {most}", name)
    if "retries" in fields:
        Number(int, 0, limits.retries).check("retries", fields["retries"])
    for name in filter(fields.get, ONLY_OFF):
        raise RefusalError(f"{name} is not supported; leave it false", name)


def _flattened(document: Any) -> Iterator[tuple[str, Any]]:
    def items(value: Any, name: str) -> Any:
        if not isinstance(value, dict):
            raise RefusalError(f"{name} should be a JSON object", name)
        return value.items()

    for name, value in items(document, "the request"):
        if name not in ("extra_params", "stage_params") or value is None:
            yield name, value
            continue
        for key, inner in items(value, name):  # stage_params has an object for each stage
            if name == "stage_params" and isinstance(inner, dict):
                yield from inner.items()
            else:
                yield key, inner


def _stream_format(service: Service, fields: Mapping[str, Any], audio_format: str) -> str | None:
    kind = typed(fields, "stream_format", str)
    if kind not in (None, "audio", "sse"):
        raise RefusalError(
            f"stream_format should be audio or sse, not {kind!r:.40}", "stream_format"
        )
    if kind or "stream" in fields:
        usual = "sse" if Compat.VLLM_OMNI in service.compat else "audio"
        return kind or (usual if typed(fields, "stream", bool) else None)
    # OpenAI streams PCM unasked, and its clients are known by its names.
    model, voice = fields.get("model"), fields.get("voice")
    is_openai = model != service.name and str(model).startswith(OPENAI_MODELS)
    is_openai |= voice in OPENAI_VOICES and voice not in service.voices.names
    can_stream = all(fields.get(name, off) == off for name, off in NEEDS_WHOLE_AUDIO.items())
    return "audio" if audio_format == "pcm" and is_openai and can_stream else None


def _check_task(task: str, options: Options) -> None:
    if (needs := TASK_NEEDS.get(task.lower())) is None:
        raise RefusalError(f"task_type {task!r:.40} is not supported", "task_type")
    if needs and not set(needs) & set(options):
        raise RefusalError(f"task_type {task} needs {needs[0]}", "task_type")
