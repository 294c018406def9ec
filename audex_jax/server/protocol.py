"""From a request's JSON to `speak`'s arguments, in OpenAI's, vllm-omni's and sglang-omni's words.

Only the fields named here get through, and none of them can be a path.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from audex_jax.data.voices import Voice
from audex_jax.options.schema import SCALARS, Number, Options, suggestion
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError, typed
from audex_jax.server.voices import DEFAULT_VOICE, inline_voice, stored_voice

SYNONYMS = {
    "max_new_tokens": "max_steps",
    "max_tokens": "max_steps",
    "min_tokens": "min_steps",
    "speaker": "voice",
    "instruct": "instructions",
    "lang_code": "language",
}
SAMPLING = tuple(name for name in SCALARS if name != "best_of")  # that one needs a judge
CLONING = ("ref_audio", "ref_text", "ref_words", "references", "speaker_embedding")
DELIVERY = ("response_format", "sample_rate", "stream", "stream_format")
SPEECH = ("model", "input", "voice", "instructions", "speed", "language", "task_type")
FIELDS = (*SPEECH, *SAMPLING, *CLONING, *DELIVERY)
# What each of vllm-omni's task types cannot do without.
TASK_NEEDS = {
    "tts": (),
    "customvoice": (),
    "base": ("ref_audio", "ref_frames", "speaker", "speaker_embedding"),
    "voicedesign": ("instruction",),
}


@dataclass(frozen=True)
class SpeechRequest:
    text: str
    options: Options
    response_format: str
    sample_rate: int | None
    stream_format: str | None  # None for a whole response


def parse(body: bytes, model: str, voices: Mapping[str, Voice], limits: Limits) -> SpeechRequest:
    fields = _fields(body)
    if (asked := typed(fields, "model", str, model)) != model:
        message = f"there is no model {asked!r:.60}; this server has {model}"
        raise RefusalError(message, "model", 404, "model_not_found")
    if "input" not in fields:
        raise RefusalError("input is missing", "input")
    _check_limits(fields, limits)
    _check_can_be_honoured(fields)
    options = {name: fields[name] for name in SAMPLING if name in fields}
    options |= stored_voice(fields, voices) | inline_voice(fields, limits)
    if (language := typed(fields, "language", str, "auto").lower()) != "auto":
        options["language"] = "en" if language == "english" else language
    if fields.get("top_k") == -1:  # vLLM's way to switch it off
        options["top_k"] = 0
    if fields.get("instructions"):
        options["instruction"] = typed(fields, "instructions", str | dict)
    _check_task(typed(fields, "task_type", str, "tts"), options)
    if (rate := fields.get("sample_rate")) is not None:
        rate = Number(int, 8_000, 192_000).check("sample_rate", rate)
    kind = typed(fields, "response_format", str, "wav").lower()
    return SpeechRequest(typed(fields, "input", str), options, kind, rate, _stream_format(fields))


def _check_limits(fields: Mapping[str, Any], limits: Limits) -> None:
    most = limits.text_characters
    for name in ("input", "instructions", "ref_text"):
        if (size := len(str(fields.get(name, "")))) > most:
            raise RefusalError(f"{name} has {size} characters; the limit is {most}", name)
    if "retries" in fields:
        Number(int, 0, limits.retries).check("retries", fields["retries"])


def _check_can_be_honoured(fields: Mapping[str, Any]) -> None:
    if fields.get("speed", 1) != 1:
        raise RefusalError("speed must be 1: these models have no control of it", "speed")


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
            if name == "stage_params" and isinstance(inner, dict):
                yield from inner.items()
            else:
                yield key, inner


def _stream_format(fields: Mapping[str, Any]) -> str | None:
    kind = typed(fields, "stream_format", str)
    if kind not in (None, "audio", "sse"):
        raise RefusalError(
            f"stream_format should be audio or sse, not {kind!r:.40}", "stream_format"
        )
    return kind or ("audio" if typed(fields, "stream", bool) else None)


def _check_task(task: str, options: Options) -> None:
    if (needs := TASK_NEEDS.get(task.lower())) is None:
        raise RefusalError(f"task_type {task!r:.40} is not supported", "task_type")
    if needs and not set(needs) & set(options):
        raise RefusalError(f"task_type {task} needs {needs[0]}", "task_type")
