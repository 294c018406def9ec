"""From a request's JSON to `speak`'s arguments, in OpenAI's, vllm-omni's and sglang-omni's words.

Only the fields named here get through, and none of them can be a path.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from audex_jax.audio.clips import Audio, decode_audio
from audex_jax.engine.options import SCALARS, Number, Options, suggestion
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.voice import Voice

DEFAULT_VOICE = "default"
SYNONYMS = {
    **dict.fromkeys(("max_new_tokens", "max_tokens"), "max_steps"),
    **{"min_tokens": "min_steps", "speaker": "voice", "instruct": "instructions"},
    "lang_code": "language",
}
SAMPLING = tuple(name for name in SCALARS if name != "best_of")  # that one needs a judge
CLONING = ("ref_audio", "ref_text", "ref_words", "references", "speaker_embedding")
DELIVERY = ("response_format", "sample_rate", "stream", "stream_format")
FIELDS = (
    "model",
    "input",
    "voice",
    "instructions",
    "speed",
    "language",
    "task_type",
    *SAMPLING,
    *CLONING,
    *DELIVERY,
)
REFERENCE_CLIPS = ("audio_path", "audio", "data")
# What each of vllm-omni's task types cannot do without.
TASK_NEEDS = {
    "tts": (),
    "customvoice": (),
    "base": ("ref_audio", "ref_frames", "speaker", "speaker_embedding"),
    "voicedesign": ("instruction",),
}
MAX_CLIPS = 16


@dataclass(frozen=True)
class SpeechRequest:
    text: str
    options: Options
    response_format: str
    sample_rate: int | None
    stream_format: str | None  # None for a whole response


def parse(body: bytes, model: str, voices: Mapping[str, Voice], limits: Limits) -> SpeechRequest:
    fields = _fields(body)
    if _typed(fields, "model", str, model) != model:
        raise RefusalError(
            f"there is no model {fields['model']!r:.60}; this server has {model}",
            "model",
            404,
            "model_not_found",
        )
    if "input" not in fields:
        raise RefusalError("input is missing", "input")
    for name in ("input", "instructions", "ref_text"):
        if (size := len(str(fields.get(name, "")))) > limits.text_characters:
            raise RefusalError(
                f"{name} has {size} characters; the limit is {limits.text_characters}", name
            )
    if fields.get("speed", 1) != 1:
        raise RefusalError("speed must be 1: these models have no control of it", "speed")
    if not re.fullmatch(
        r"auto|english|en([-_]\w+)?", _typed(fields, "language", str, "auto").lower()
    ):
        raise RefusalError(
            "language cannot be chosen: the model reads it from the text", "language"
        )
    if "retries" in fields:
        Number(int, 0, limits.retries).check("retries", fields["retries"])
    options = {name: fields[name] for name in SAMPLING if name in fields}
    options |= _voice(fields, voices) | _cloning(fields, limits)
    if fields.get("top_k") == -1:  # vLLM's way to switch it off
        options["top_k"] = 0
    if fields.get("instructions"):
        options["instruction"] = _typed(fields, "instructions", str | dict)
    _check_task(_typed(fields, "task_type", str, "tts"), options)
    rate = (
        Number(int, 8_000, 192_000).check("sample_rate", fields["sample_rate"])
        if "sample_rate" in fields
        else None
    )
    kind = _typed(fields, "response_format", str, "wav").lower()
    return SpeechRequest(_typed(fields, "input", str), options, kind, rate, _stream_format(fields))


def _fields(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"the body is not valid JSON: {error}") from None
    fields: dict[str, Any] = {}
    for spelled, value in _flattened(document):
        name = SYNONYMS.get(spelled, spelled)
        if value is None:
            continue
        if name not in FIELDS:
            raise RefusalError(
                f"the field {spelled!r:.60} is not supported{suggestion(spelled[:60], FIELDS)}",
                spelled,
            )
        # OpenAI's client always sends a voice, so its default gives way to `speaker`.
        if name in fields and fields[name] not in (value, DEFAULT_VOICE):
            if value == DEFAULT_VOICE:
                continue
            raise RefusalError(f"{name} is given twice, with different values", spelled)
        fields[name] = value
    return fields


def _flattened(document: Any) -> Iterator[tuple[str, Any]]:
    def items(value: Any, name: str) -> Any:
        if not isinstance(value, dict):
            raise RefusalError(
                f"{name} should be a JSON object", None if value is document else name
            )
        return value.items()

    for name, value in items(document, "the body"):
        if name not in ("extra_params", "stage_params") or value is None:
            yield name, value
            continue
        for key, inner in items(value, name):  # stage_params has an object for each stage
            yield from (
                items(inner, name)
                if name == "stage_params" and isinstance(inner, dict)
                else [(key, inner)]
            )


def _typed(fields: Mapping[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    if name in fields and not isinstance(fields[name], kind):
        raise RefusalError(f"{name} cannot be {json.dumps(fields[name]):.40}", name)
    return fields.get(name, default)


def _stream_format(fields: Mapping[str, Any]) -> str | None:
    kind = _typed(fields, "stream_format", str)
    if kind not in (None, "audio", "sse"):
        raise RefusalError(
            f"stream_format should be audio or sse, not {kind!r:.40}", "stream_format"
        )
    return kind or ("audio" if _typed(fields, "stream", bool) else None)


def _voice(fields: Mapping[str, Any], voices: Mapping[str, Voice]) -> Options:
    given = fields.get("voice", DEFAULT_VOICE)
    name = given.get("id") if isinstance(given, dict) else given
    if name == DEFAULT_VOICE:
        return {}
    if not isinstance(name, str) or name not in voices:
        raise RefusalError(
            f"there is no voice {name!r:.60}; use {', '.join([DEFAULT_VOICE, *voices]):.300}",
            "voice",
        )
    return {"speaker": voices[name]}


def _cloning(fields: Mapping[str, Any], limits: Limits) -> Options:
    kinds = {
        "ref_audio": str | list,
        "ref_text": str | list,
        "ref_words": list | dict,
        "speaker_embedding": list,
    }
    options = {name: _typed(fields, name, kind) for name, kind in kinds.items() if name in fields}
    if references := _typed(fields, "references", list):
        if {"ref_audio", "ref_text"} & set(options):
            raise RefusalError("give either references or ref_audio and ref_text", "references")
        options |= _references(references)
    if "ref_audio" in options:
        clips = (
            options["ref_audio"]
            if isinstance(options["ref_audio"], list)
            else [options["ref_audio"]]
        )
        if not 0 < len(clips) <= MAX_CLIPS:
            raise RefusalError(f"give from 1 to {MAX_CLIPS} clips", "ref_audio")
        options["ref_audio"] = [_clip(clip, limits.clip_samples // len(clips)) for clip in clips]
    return options


def _references(items: list[Any]) -> Options:
    known = {*REFERENCE_CLIPS, "text", "vq_codes", "media_type"}
    if not all(isinstance(item, dict) and set(item) <= known for item in items):
        raise RefusalError(
            "each of references has a text, and audio_path or vq_codes", "references"
        )
    texts = [_typed(item, "text", str | None) for item in items]
    if len(items) == 1 and items[0].get("vq_codes") is not None:
        return {"ref_frames": _typed(items[0], "vq_codes", list), "ref_text": texts[0]}
    clips = [next(filter(None, map(item.get, REFERENCE_CLIPS)), None) for item in items]
    return {"ref_audio": clips, "ref_text": texts}


def _clip(value: Any, max_samples: int) -> Audio:
    try:
        encoded = re.sub(r"\Adata:[^,]{0,100};base64,|\s", "", value)
        data = base64.b64decode(encoded, validate=True)
    except (TypeError, ValueError):
        raise RefusalError(
            "a clip must be inline, as a base64 data URI: the server opens no path or URL",
            "ref_audio",
        ) from None
    return decode_audio(data, "the reference clip", max_samples)


def _check_task(task: str, options: Options) -> None:
    if (needs := TASK_NEEDS.get(task.lower())) is None:
        raise RefusalError(f"task_type {task!r:.40} is not supported", "task_type")
    if needs and not set(needs) & set(options):
        raise RefusalError(f"task_type {task} needs {needs[0]}", "task_type")
