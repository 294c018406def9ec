"""The voice that a request names or brings along. None of it can be a path."""

import base64
import io
import re
from collections.abc import Mapping
from typing import Any

from audex_jax.audio.clips import Audio
from audex_jax.audio.decoding import Limit, Span, decode
from audex_jax.data.voices import Voice
from audex_jax.options.schema import Options
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError, typed

DEFAULT_VOICE = "default"
REFERENCE_CLIPS = ("audio_path", "audio", "data")
MAX_CLIPS = 16


def stored_voice(fields: Mapping[str, Any], voices: Mapping[str, Voice]) -> Options:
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


def inline_voice(fields: Mapping[str, Any], limits: Limits) -> Options:
    kinds = {
        "ref_audio": str | list,
        "ref_text": str | list,
        "ref_words": list | dict,
        "speaker_embedding": list,
    }
    options = {name: typed(fields, name, kind) for name, kind in kinds.items() if name in fields}
    if references := typed(fields, "references", list):
        if {"ref_audio", "ref_text"} & set(options):
            raise RefusalError("give either references or ref_audio and ref_text", "references")
        options |= _references(references)
    if "ref_audio" in options:
        given = options["ref_audio"]
        clips = given if isinstance(given, list) else [given]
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
    texts = [typed(item, "text", str | None) for item in items]
    if all(item.get("vq_codes") is not None for item in items):
        return {"ref_frames": [typed(item, "vq_codes", list) for item in items], "ref_text": texts}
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
    return decode(io.BytesIO(data), "the reference clip", Span(), Limit(samples=max_samples))
