"""The caption through which Ming is told how to speak. The model reads its fields in Chinese."""

import json
from collections.abc import Mapping
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.options.schema import suggestion

FIELDS = {
    "dialect": "方言",
    "style": "风格",
    "speed": "语速",
    "pitch": "基频",
    "volume": "音量",
    "emotion": "情感",
    "background": "BGM",
    "voice": "IP",
}
BACKGROUND_FIELDS = ("Genre", "Mood", "Instrument", "Theme", "ENV", "SNR")
ORDER_WITH_SNR = ("BGM", "情感", "方言", "风格", "语速", "基频", "音量", "IP")
LEVELS = {"low": "低", "medium": "中", "high": "高"}
ENGLISH_VALUES = {
    "语速": {"slow": "慢速", "medium": "中速", "fast": "快速"},
    "基频": LEVELS,
    "音量": LEVELS,
    "情感": {"happy": "高兴", "angry": "愤怒", "sad": "悲伤"},
}


def caption(instruction: Any, voice_name: str | None) -> str:
    """`instruction` is a dict of fields, or prose that describes a style."""
    if not isinstance(instruction, str | Mapping | None):
        raise InputError(f"instruction should be text or a dict, not {type(instruction).__name__}")
    given = {"style": instruction} if isinstance(instruction, str) else dict(instruction or {})
    fields: dict[str, Any] = dict.fromkeys(FIELDS.values())
    fields["BGM"] = dict.fromkeys(BACKGROUND_FIELDS)
    for key, value in given.items():
        field = _known(key, FIELDS | {own.lower(): own for own in FIELDS.values()})
        if value is not None:
            fields[field] = _background(value) if field == "BGM" else _value(field, value)
    if voice_name is not None:
        fields["IP"] = voice_name
    if fields["BGM"].get("SNR") is not None:
        fields = {field: fields[field] for field in ORDER_WITH_SNR}
    sequence = [{"序号": 1, "说话人": "speaker_1", **fields}]
    return json.dumps({"audio_sequence": sequence}, ensure_ascii=False)


def _known(key: Any, names: Mapping[str, str]) -> str:
    if str(key).lower() not in names:
        hint = suggestion(str(key).lower(), names) or f"; the fields are {', '.join(names)}"
        raise InputError(f"unknown field {key!r:.40} in the instruction{hint}")
    return names[str(key).lower()]


def _value(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"the instruction's {field} should be text, not {value!r:.40}")
    return ENGLISH_VALUES.get(field, {}).get(value.lower(), value)


def _background(given: Any) -> dict[str, Any]:
    """As upstream, it replaces the whole inner object and keeps the caller's order."""
    plain = str | int | float | None
    if not isinstance(given, Mapping) or not all(isinstance(v, plain) for v in given.values()):
        raise InputError(
            f"the instruction's background should be a dict of {', '.join(BACKGROUND_FIELDS)}"
        )
    names = {field.lower(): field for field in BACKGROUND_FIELDS}
    return {_known(key, names): value for key, value in given.items()}
