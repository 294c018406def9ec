"""The standard names of a manifest's columns, and the spellings that stand for each."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError

# Of several spellings, the first listed wins. Case, spaces and underscores do not count.
COLUMN_SPELLINGS = {
    "id": "id utt utt_id utterance_id key",
    "name": "name",  # of the row, or of its speaker
    "text": (
        "text sentence target_text gen_text transcript transcription normalized_text "
        "text_normalized normalized_transcription raw_text raw_transcription sentences texts txt"
    ),
    "language": "language lang locale",
    "ref_text": "ref_text prompt_text reference_text",
    "ref_audio": (
        "ref_audio prompt_wav prompt_audio reference_audio ref_wav "
        "ref_audio_path prompt_wav_path prompt_audio_path reference_audio_path ref_wav_path"
    ),
    "audio": (
        "audio wav audio_path wav_path audio_filepath file_name path file wav_filename audio_file "
        "audio_filename audio_name wav_file wav_name file_path"
    ),
    "channel": "channel channel_selector channel_index channel_id",
    "ref_channel": "ref_channel prompt_channel reference_channel",
    "frames": "frames codes",
    "words": "words",
    "preferred": "preferred chosen preferred_audio chosen_audio preferred_frames chosen_frames",
    "rejected": "rejected rejected_audio rejected_frames",
}
# The times have too many spellings to list, from `start` to `Segment end time (ms)`.
TIME_COLUMN = re.compile(
    r"(?P<ref_>ref|reference|prompt)?"
    r"(?:segment|seg|audio|clip|utt|utterance|speech|chunk|sentence|time|t|x)?"
    r"(?:(?P<start>start|begin|onset|from|(?<=[tx])min|t0)|(?P<end>end|stop|finish|to|(?<=[tx])max|t1)"
    r"|(?P<offset>offset)|(?P<duration>duration|dur))(?:time|timestamp|ts|offset)?(?:in)?"
    r"(?:secs?|seconds?|(?P<_ms>ms|msecs?|millis|milliseconds?)|(?P<_samples>samples?|frames?))?"
)
# Any other name with one of these words may be a time, which is then asked about.
POSSIBLE_TIMES = {"unread_start": "start|begin|timestamps?", "unread_end": "end|stop|length"}
UNKNOWN = ""  # the standard name of a column that is not read
MAX_NAME_LENGTH = 40  # of a column
MAX_TITLE_ROWS = 10  # among which a header is looked for


def normalize_name(name: str) -> str:
    """A column's name in lower case, without spaces, joining marks, brackets or quotes."""
    return re.sub(r'[\s_()\[\]"#\ufeff-]+', "", name.lower())


SPELLINGS = {
    column: tuple(map(normalize_name, spellings.split()))
    for column, spellings in COLUMN_SPELLINGS.items()
}


@lru_cache(64)
def match_columns(header: tuple[str, ...], text_column: str | None = None) -> tuple[str, ...]:
    """The standard name of each column in `header`, or `UNKNOWN`.

    A time's name has any prefix and unit, as in `start`, `end_ms` or `ref_duration`.
    """
    spellings_by_column = dict(SPELLINGS)
    if text_column:
        spellings_by_column["text"] = (normalize_name(text_column),)

    names = [normalize_name(cell) for cell in header]
    for cell in sorted(header, key=len):  # so that `start_seconds` wins over `start`
        # `end_s` is a time, and `ends` is not.
        without_seconds = re.sub(r"[\W_]s\W*$", "", cell)
        if match := TIME_COLUMN.fullmatch(normalize_name(without_seconds)):
            column = "".join(part for part, found in match.groupdict().items() if found)
            spellings_by_column[column] = (normalize_name(cell),)
        elif len(cell) < MAX_NAME_LENGTH:
            for column, words in POSSIBLE_TIMES.items():
                if re.search(rf"(?i)(?<![a-z])(?:{words})(?![a-z])", cell):
                    spellings_by_column[column] = (normalize_name(cell),)

    columns = [UNKNOWN] * len(header)
    for column, spellings in spellings_by_column.items():
        indices = [names.index(spelling) for spelling in spellings if spelling in names]
        # The user's `text_column` may be a spelling of another column.
        free_indices = [index for index in indices if columns[index] != "text"]
        if free_indices:
            columns[free_indices[0]] = column
    return tuple(columns)


def count_known_columns(columns: Sequence[str]) -> int:
    return sum(column not in (UNKNOWN, *POSSIBLE_TIMES) for column in columns)


def is_audio_path(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(SUFFIXES)


def name_values(columns: Sequence[str], values: Iterable[Any]) -> dict[str, Any]:
    """The values of the known `columns`. An audio file in any other is kept as `unread_audio`."""
    fields = {}
    for column, value in zip(columns, values, strict=False):
        if column != UNKNOWN:
            fields[column] = value
        elif "audio" not in columns and is_audio_path(value):
            fields["unread_audio"] = value
    return fields


def unread_audio_error(name: str) -> InputError:
    """The question about a file that a column of an unknown name holds."""
    return InputError(
        f"if {name!r:.80} is the row's audio, name its column audio; "
        "if not, name it ref_audio or remove it"
    )


def standardize_fields(fields: Mapping[Any, Any], text_column: str | None) -> dict[str, Any]:
    """`fields` under the standard names, without the unknown ones. One must be the text."""
    header = tuple(str(name) for name in fields)
    columns = match_columns(header, text_column)
    if "text" not in columns:
        raise InputError(describe_missing_text(header, text_column))
    return name_values(columns, fields.values())


def describe_missing_text(header: Sequence[str], text_column: str | None) -> str:
    """The message for a `header` that has no text column."""
    missing = f"column {text_column}" if text_column else "text field"
    return f"there is no {missing}; give one of {', '.join(header):.200} as --text-column"


def warn_of_other_text_columns(header: Sequence[str], file: Path, text_column: str | None) -> None:
    """Say which column is spoken, if several could be the text and the user chose none."""
    if text_column:
        return
    spellings = SPELLINGS["text"]
    candidates = [name for name in header if normalize_name(name) in spellings]
    candidates.sort(key=lambda name: spellings.index(normalize_name(name)))
    if len(candidates) > 1:
        chosen, runner_up = candidates[:2]
        message = f"{file}: speaking the column {chosen}; --text-column may name {runner_up}"
        warnings.warn(message, stacklevel=1)
