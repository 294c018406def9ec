"""Subtitles. Each cue is a row, whose audio is that span of the recording of the same name."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any

from more_itertools import split_at

from audex_jax.common.errors import InputError
from audex_jax.data.fields import find_audio_named
from audex_jax.data.layouts.speech import NEVER_SPEECH
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

# Such as `{\an8}`, `<i>`, `<v Guide>` and `<00:01.500>`. Any other bracket is text.
STYLING = re.compile(
    r"(?i)\{\\[^{}]*\}|</?(?:[biusc]|ruby|rt)(?:\.\S+?)?>|</?(?:v|font|lang|span)\b[^<>]*>|<\d[\d:.]+>"
)
VTT_BLOCKS = ("WEBVTT", "NOTE", "STYLE", "REGION")  # how those start that are not cues


def read_srt(source: Source) -> Iterator[ManifestRecord]:
    return _make_records(_parse_cues(source, "srt"), source)


def read_vtt(source: Source) -> Iterator[ManifestRecord]:
    return _make_records(_parse_cues(source, "vtt"), source)


def _parse_cues(source: Source, format: str) -> list[Any]:
    import webvtt

    lines = []
    for above, line in pairwise(["", *source.lines.all]):
        is_padding = line == " \n" and "-->" in above  # as YouTube starts a cue
        lines.append("<c></c>" if is_padding else line.strip())
    try:
        cues = webvtt.from_buffer(dropwhile(lambda line: not line, lines), format).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise InputError(f"cannot read {source.path} as {format.upper()}: {error}") from None

    # The library passes over a cue that it cannot parse.
    unclaimed_lines = Counter(line for cue in cues for line in cue.lines)
    for number, line in _find_spoken_lines(lines, format):
        unclaimed_lines[line] -= 1
        if unclaimed_lines[line] < 0:
            raise InputError(f"{source.origin(number)}: {line!r:.60} is in no well-formed cue")
    return cues


def _find_spoken_lines(lines: list[str], format: str) -> Iterator[tuple[int, str]]:
    """Yield each numbered line that is not a cue's name or times, a header or a comment."""
    for block in split_at(enumerate(lines, 1), lambda numbered: not numbered[1]):
        is_comment = format == "vtt" and block and block[0][1].startswith(VTT_BLOCKS)
        for (number, line), (_, following) in pairwise([*block, (0, "")]):
            if not (is_comment or line.isdecimal() or "-->" in line or "-->" in following):
                yield number, line


def _make_records(cues: list[Any], source: Source) -> Iterator[ManifestRecord]:
    recording = _name_recording(source.path)
    previous_lines: list[str] = []
    for number, cue in enumerate(cues, 1):
        lines = [html.unescape(STYLING.sub("", line)).strip() for line in cue.lines]
        lines = [line for line in lines if line]
        text = " ".join(lines)
        fault = f"{text!r:.100} runs into malformed times" if NEVER_SPEECH.search(text) else None
        if len(lines) > 1 and lines[:1] == previous_lines[-1:]:
            fault = "it repeats the line before it, as rolling captions do; remove the repeats"
        previous_lines = lines
        fields = {"text": text, "audio": recording, "start": cue.start, "end": cue.end}
        if any(map(str.isalnum, text)):  # a cue may be empty, or hold only a musical note
            yield ManifestRecord(f"{source.path}, cue {number}", fields, fault=fault)


def _name_recording(subtitles: Path) -> str:
    """The name of the audio file beside `talk.srt` or `talk.en.srt`, by default `talk.wav`."""
    stem = subtitles.with_suffix("")
    has_language = re.fullmatch(r"\.[a-z]{2,3}([-_][A-Za-z]+)?", stem.suffix)
    recording = find_audio_named([stem, stem.with_suffix("")] if has_language else [stem])
    return recording.name if recording else f"{stem.name}.wav"
