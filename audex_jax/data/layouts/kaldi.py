"""Kaldi's data folders.

A row's `audio` is a function that looks the clip up. So a corpus whose audio cannot be read still
serves as a list of sentences.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import reading
from audex_jax.data.fields import find_above
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source


def is_text_file(source: Source) -> bool:
    """Whether it is the `text` of one of Kaldi's folders, or a chapter of LibriSpeech."""
    file = source.path
    if file.name == "text":
        return file.with_name("wav.scp").exists() or file.with_name("utt2spk").exists()
    return file.name.endswith(".trans.txt")


def read_text_file(source: Source) -> Iterator[ManifestRecord]:
    """Yield the utterances in Kaldi's `text`, whose audio is in `wav.scp` and `segments`."""

    @cache
    def read_table(name: str) -> dict[str, str]:
        table = source.other(source.path.with_name(name))
        if not table.path.exists():
            return {}
        with reading(table.path):
            return {key: value for _, key, value in _parse_lines(table)}

    def find_audio(utterance_id: str) -> dict[str, Any] | None:
        # Without a segment, the utterance is the whole recording of the same id.
        segment = read_table("segments").get(utterance_id) or utterance_id
        recording_id, *span = segment.split()
        file = read_table("wav.scp").get(recording_id)
        if not file:
            return None
        if file.endswith("|") or re.search(r"\.ark:\d+$", file):
            raise InputError(f"wav.scp has {file!r:.80}; only paths of audio files are read")
        return {"path": find_above(source.path, file), **_parse_span(span, utterance_id)}

    for number, utterance_id, text in _parse_lines(source):
        fields = {"id": utterance_id, "text": text, "audio": partial(find_audio, utterance_id)}
        yield ManifestRecord(source.origin(number), fields)


def _parse_lines(source: Source) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number, its first word, and the rest of it."""
    for number, line in enumerate(source.lines.all, 1):
        if parts := line.split(maxsplit=1):
            value = parts[1].strip() if len(parts) > 1 else ""
            yield number, parts[0], value


def _parse_span(fields: list[str], utterance_id: str) -> dict[str, Any]:
    """The span for a segment's start, end and any channel. An end below 0 is the recording's."""
    if not fields:
        return {"offset": 0.0, "duration": None}
    try:
        start, end = map(float, fields[:2])
        span = {"offset": start, "duration": None if end < 0 else end - start}
        if fields[2:]:
            (span["channel"],) = map(int, fields[2:])
    except ValueError:
        raise InputError(
            f"segments should have a start, an end and at most a channel for {utterance_id}, "
            f"not {' '.join(fields)!r:.60}"
        ) from None
    return span
