"""An encoded row as bytes, in MessagePack. Reading them runs no code, as a pickle could."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from flax import serialization

from audex_jax.common.timing import Timing
from audex_jax.data.voices import Voice, Word
from audex_jax.engine.jobs import StopReason
from audex_jax.synthesis.speech import Speech, join_pieces
from audex_jax.training.rows import PreferencePair, TrainingRow

KIND = "__kind__"  # the key that says what a dict stands for
SPEECH_ARRAYS = ("audio", "frames", "prompt_ids", "rows", "stop_probabilities", "logprobs")


def row_to_bytes(row: TrainingRow) -> bytes:
    """The record of an encoded row. Its origin is left out, so equal rows have equal records."""
    return to_bytes({"text": row.text, "spoken": row.spoken, "options": row.options})


def row_from_bytes(record: bytes, place: str) -> TrainingRow:
    """The row of a record. Its origin quotes its text, by which it can be found in a manifest."""
    fields = from_bytes(record)
    return TrainingRow(origin=f"{place} ({fields['text'][:40]!r})", **fields)


def to_bytes(value: Any) -> bytes:
    """The bytes of plain values, arrays, voices, speech and pairs, in any lists and dicts."""
    return serialization.msgpack_serialize(_to_plain(value), in_place=True)


def from_bytes(record: bytes) -> Any:
    return _from_plain(serialization.msgpack_restore(record))


def _to_plain(value: Any) -> Any:
    if isinstance(value, Voice):
        fields = vars(value) | {"words": [asdict(word) for word in value.words]}
        return {KIND: "voice", **_to_plain(fields)}
    if isinstance(value, Speech):
        pieces = [_piece_to_plain(piece) for piece in value.pieces]
        return {KIND: "speech", "text": value.text, "pieces": pieces}
    if isinstance(value, PreferencePair):
        return {KIND: "pair", **_to_plain(value._asdict())}
    if isinstance(value, Mapping):
        return {str(name): _to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    if isinstance(value, str):
        return str(value)  # MessagePack refuses a subclass
    if isinstance(value, np.generic):
        return value.item()
    return value


def _piece_to_plain(piece: Speech) -> dict[str, Any]:
    fields = {name: getattr(piece, name) for name in SPEECH_ARRAYS}
    fields |= {
        "text": piece.text,
        "sample_rate": piece.sample_rate,
        "stop_reason": piece.stop_reason.value,
        "settings": piece.settings,
        "flags": piece.flags,
        "negative_prompt": piece.negative_prompt,
    }
    return _to_plain(fields)


def _from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: _from_plain(item) for name, item in value.items()}
    kind = fields.pop(KIND, None)
    if kind == "voice":
        fields["words"] = tuple(Word(**word) for word in fields["words"])
        return Voice(**fields)
    if kind == "speech":
        return join_pieces(fields["text"], [_piece_from_plain(piece) for piece in fields["pieces"]])
    if kind == "pair":
        return PreferencePair(**fields)
    return fields


def _piece_from_plain(fields: dict[str, Any]) -> Speech:
    fields["stop_reason"] = StopReason(fields["stop_reason"])
    fields["flags"] = tuple(fields["flags"])
    return Speech(**fields, timing=Timing())
