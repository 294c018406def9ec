"""Subtitles. Each cue is a row, whose audio is that span of the recording of the same name."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.data.fields import find_audio_named
from audex_jax.data.layouts.speech import find_fault
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

STYLING = re.compile(r"\{\\[^{}]*\}|</?[A-Za-z\d][^<>]*>")  # such as `{\an8}` and `<i>`
SRT_INDEX_OR_TIMES = re.compile(r"\d*|.*-->.*")


def read_srt(source: Source) -> Iterator[ManifestRecord]:
    lines = [line.strip() for line in source.lines.all]
    cues = _parse_cues(lines, "srt", source)
    # The library passes over a cue that it cannot parse.
    kept_lines = {line for cue in cues for line in cue.lines}
    for number, line in enumerate(lines, 1):
        if line not in kept_lines and not SRT_INDEX_OR_TIMES.fullmatch(line):
            raise InputError(
                f"{source.origin(number)}: {line!r:.60} is in no cue with a number and valid times"
            )
    return _make_records(cues, source)


def read_vtt(source: Source) -> Iterator[ManifestRecord]:
    lines = [line.rstrip() if line.strip() else line.strip("\n") for line in source.lines.all]
    return _make_records(_parse_cues(lines, "vtt", source), source)


def _parse_cues(lines: list[str], format: str, source: Source) -> list[Any]:
    import webvtt

    trimmed_lines = "\n".join(lines).strip().split("\n")
    try:
        return list(webvtt.from_buffer(trimmed_lines, format, strict=format == "vtt"))
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise InputError(f"cannot read {source.path} as {format.upper()}: {error!s:.200}") from None


def _make_records(cues: list[Any], source: Source) -> Iterator[ManifestRecord]:
    recording = _name_recording(source.path)
    previous_lines: list[str] = []
    for number, cue in enumerate(cues, 1):
        lines = [html.unescape(STYLING.sub("", line)).strip() for line in cue.lines]
        lines = [line for line in lines if line]
        text = " ".join(lines)
        fault = find_fault(text, None)
        if len(lines) > 1 and lines[:1] == previous_lines[-1:]:
            fault = "it repeats the line before it, as rolling captions do; remove the repeats"
        previous_lines = lines
        fields = {"text": text, "audio": recording, "start": cue.start, "end": cue.end}
        if any(map(str.isalnum, text)):  # a cue may be empty, or hold only a musical note
            yield ManifestRecord(f"{source.path}, cue {number}", fields, fault=fault)


def _name_recording(subtitles: Path) -> str:
    """The name of the audio file beside `talk.srt` or `talk.en.srt`, by default `talk.wav`."""
    stem = subtitles.with_suffix("")
    recording = find_audio_named([stem, stem.with_suffix("")])
    return recording.name if recording else f"{stem.name}.wav"
