"""Encoding checked rows, so that none of them needs a clip or a file again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from more_itertools import split_into

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.common.hosts import spans_hosts
from audex_jax.options.presets import without_preset
from audex_jax.options.schema import VOICE_OPTIONS, Options
from audex_jax.synthesis.speech import Speech
from audex_jax.training.bad_rows import noting_fault
from audex_jax.training.corpus.checks import CheckedRow
from audex_jax.training.index import IndexEntry, index_entry
from audex_jax.training.preprocessing import build_examples, build_pair
from audex_jax.training.rows import PreferencePair, TrainingRow, join_takes


class EncodedRow(NamedTuple):
    """A row as a corpus stores it, with what its index says of it."""

    row: TrainingRow
    entry: IndexEntry
    seconds: float


def encode_rows(tts: TTS, rows: Sequence[CheckedRow], bad_rows: list[str]) -> list[EncodedRow]:
    """Encode `rows` in batches. Those that the model cannot learn go to `bad_rows` instead."""
    spoken: Sequence[Any] | None
    try:
        spoken = _encode_takes(tts, [checked.row for checked in rows])
    except InputError:  # one at a time, to tell which rows are at fault
        spoken = None

    encoded_rows = []
    for index, (row, seconds, clip_digests) in enumerate(rows):
        with noting_fault(row.origin, bad_rows):
            encoded_spoken = _encode_takes(tts, [row])[0] if spoken is None else spoken[index]
            encoded = replace(row, spoken=encoded_spoken, options=_encode_options(tts, row))
            entry = index_entry(encoded, _count_tokens(tts, encoded), clip_digests)
            encoded_rows.append(EncodedRow(encoded, entry, seconds))
    return encoded_rows


def _encode_takes(tts: TTS, rows: Sequence[TrainingRow]) -> list[Any]:
    """Each row's `spoken`, with a `Voice` for each clip, and a `Speech` without its audio."""
    recordings = [
        (row.text, take, row.options.get("words"))
        for row in rows
        for take in row.takes
        if not isinstance(take, Speech)
    ]
    voices = iter(tts.encode_recordings(recordings))
    takes = [
        take.without_audio() if isinstance(take, Speech) else next(voices)
        for row in rows
        for take in row.takes
    ]
    return list(map(join_takes, split_into(takes, [len(row.takes) for row in rows])))


def _encode_options(tts: TTS, row: TrainingRow) -> Options:
    """The row's options, with its preset spelt out and its voice encoded."""
    options = without_preset(row.resolve_options({}, tts))
    options = {name: value for name, value in options.items() if value is not None}
    options.pop("words", None)  # the row's `Voice` has them now
    voice = {name: options.pop(name) for name in VOICE_OPTIONS if name in options}
    if voice.keys() & {"ref_audio", "ref_frames"}:  # so that a run's voice does not show through
        options |= dict.fromkeys(VOICE_OPTIONS)
    return options | tts.encode_voice_options(**voice) if voice else options


def _count_tokens(tts: TTS, row: TrainingRow) -> int:
    """The length of the row's longest example, which raises if there can be none."""
    if row.spoken is None:
        if not spans_hosts(tts.mesh):  # or it would wait for hosts that are at other rows
            tts.request(row.text, **row.resolve_voice({}, tts), split=False)
        return len(row.text)
    if isinstance(row.spoken, PreferencePair):
        return max(map(len, build_pair(tts, row, default_voice={})))
    return max(map(len, build_examples(tts, row, default_voice={})))
