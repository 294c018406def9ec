"""The caption through which Ming is told how to speak. The model reads its fields in Chinese."""

import json
from collections.abc import Mapping
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.suggestions import suggestion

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
# A user may write a field's English name or the model's.
FIELD_SPELLINGS = FIELDS | {field.lower(): field for field in FIELDS.values()}
BACKGROUND_FIELDS = ("Genre", "Mood", "Instrument", "Theme", "ENV", "SNR")
# The order of the fields when the background has an SNR.
ORDER_WITH_SNR = ("BGM", "情感", "方言", "风格", "语速", "基频", "音量", "IP")
LEVELS = {"low": "低", "medium": "中", "high": "高"}
ENGLISH_VALUES = {
    "语速": {"slow": "慢速", "medium": "中速", "fast": "快速"},
    "基频": LEVELS,
    "音量": LEVELS,
    "情感": {"happy": "高兴", "angry": "愤怒", "sad": "悲伤"},
}


def caption(instruction: Any, voice_name: str | None) -> str:
    """The caption's JSON. `instruction` is a dict of fields, or prose that describes a style."""
    if not isinstance(instruction, str | Mapping | None):
        raise InputError(f"instruction should be text or a dict, not {type(instruction).__name__}")
    if isinstance(instruction, str):
        instruction = {"style": instruction}

    fields: dict[str, Any] = dict.fromkeys(FIELDS.values())
    fields["BGM"] = dict.fromkeys(BACKGROUND_FIELDS)
    for key, value in (instruction or {}).items():
        field = _resolve_field(key, FIELD_SPELLINGS)
        if value is None:
            continue
        fields[field] = _parse_background(value) if field == "BGM" else _translate(field, value)
    if voice_name is not None:
        fields["IP"] = voice_name
    if fields["BGM"].get("SNR") is not None:
        fields = {field: fields[field] for field in ORDER_WITH_SNR}
    sequence = [{"序号": 1, "说话人": "speaker_1", **fields}]  # its number, and its speaker
    return json.dumps({"audio_sequence": sequence}, ensure_ascii=False)


def _resolve_field(key: Any, spellings: Mapping[str, str]) -> str:
    """The model's name for the field that a user wrote as `key`, in any case."""
    spelling = str(key).lower()
    if spelling not in spellings:
        hint = suggestion(spelling, spellings) or f"; the fields are {', '.join(spellings)}"
        raise InputError(f"unknown field {key!r:.40} in the instruction{hint}")
    return spellings[spelling]


def _translate(field: str, value: Any) -> str:
    """The Chinese for one of the field's English values. Any other text stays as it is."""
    if not isinstance(value, str):
        raise InputError(f"the instruction's {field} should be text, not {value!r:.40}")
    return ENGLISH_VALUES.get(field, {}).get(value.lower(), value)


def _parse_background(background: Any) -> dict[str, Any]:
    """The caption's inner object. As upstream, it has only the caller's fields, in their order."""
    is_flat_dict = isinstance(background, Mapping) and all(
        isinstance(value, str | int | float | None) for value in background.values()
    )
    if not is_flat_dict:
        raise InputError(
            f"the instruction's background should be a dict of {', '.join(BACKGROUND_FIELDS)}"
        )
    spellings = {field.lower(): field for field in BACKGROUND_FIELDS}
    return {_resolve_field(key, spellings): value for key, value in background.items()}
