"""The standard names of a manifest's columns, and the spellings that stand for each."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError

# Of several spellings, the first listed wins.
COLUMN_SPELLINGS = {
    "id": ("id", "utt", "utt_id", "utterance_id", "key"),
    "name": ("name",),  # of the row, or of its speaker
    "text": (
        "text",
        "sentence",
        "target_text",
        "gen_text",
        "transcript",
        "transcription",
        "normalized_text",
        "text_normalized",
        "normalized_transcription",
        "raw_text",
        "raw_transcription",
        "sentences",
        "texts",
        "txt",
    ),
    "ref_text": ("ref_text", "prompt_text", "reference_text"),
    "ref_audio": ("ref_audio", "prompt_wav", "prompt_audio", "reference_audio", "ref_wav"),
    # These are for training.
    "audio": (
        "audio",
        "wav",
        "audio_path",
        "wav_path",
        "audio_filepath",
        "file_name",
        "path",
        "file",
        "filename",
        "wav_filename",
        "audio_file",
    ),
    "offset": ("offset",),
    "duration": ("duration",),
    "frames": ("frames", "codes"),
    "words": ("words",),
    "preferred": (
        "preferred",
        "chosen",
        "preferred_audio",
        "chosen_audio",
        "preferred_frames",
        "chosen_frames",
    ),
    "rejected": ("rejected", "rejected_audio", "rejected_frames"),
}
UNKNOWN = ""  # the standard name of a column that is not read


def normalize_name(name: str) -> str:
    """A column's name in lower case with underscores, without quotation marks or a `#`."""
    bare_name = name.strip(' \t"#\u00a0\ufeff')
    return re.sub(r"[\s-]+", "_", bare_name.lower())


@lru_cache(64)
def match_columns(header: tuple[str, ...], text_column: str | None = None) -> tuple[str, ...]:
    """The standard name of each column in `header`, or `UNKNOWN`."""
    spellings_by_column = dict(COLUMN_SPELLINGS)
    if text_column:
        spellings_by_column["text"] = (normalize_name(text_column),)

    names = [normalize_name(cell) for cell in header]
    columns = [UNKNOWN] * len(header)
    for column, spellings in spellings_by_column.items():
        indices = [names.index(spelling) for spelling in spellings if spelling in names]
        # The user's `text_column` may be a spelling of another column.
        free_indices = [index for index in indices if columns[index] != "text"]
        if free_indices:
            columns[free_indices[0]] = column
    return tuple(columns)


def count_known_columns(columns: Sequence[str]) -> int:
    return sum(column != UNKNOWN for column in columns)


def standardize_fields(fields: Mapping[Any, Any], text_column: str | None) -> dict[str, Any]:
    """`fields` under the standard names, without the unknown ones. One must be the text."""
    header = tuple(str(name) for name in fields)
    columns = match_columns(header, text_column)
    if "text" not in columns:
        raise InputError(describe_missing_text(header, text_column))
    pairs = zip(columns, fields.values(), strict=True)
    return {column: value for column, value in pairs if column != UNKNOWN}


def describe_missing_text(header: Sequence[str], text_column: str | None) -> str:
    """The message for a `header` that has no text column."""
    missing = f"column {text_column}" if text_column else "text field"
    return f"there is no {missing}; give one of {', '.join(header):.200} as --text-column"


def warn_of_other_text_columns(header: Sequence[str], file: Path, text_column: str | None) -> None:
    """Say which column is spoken, if several could be the text and the user chose none."""
    if text_column:
        return
    spellings = COLUMN_SPELLINGS["text"]
    names = [normalize_name(cell) for cell in header]
    candidates = sorted((name for name in names if name in spellings), key=spellings.index)
    if len(candidates) > 1:
        chosen, runner_up = candidates[:2]
        message = f"{file}: speaking the column {chosen}; --text-column may name {runner_up}"
        warnings.warn(message, stacklevel=1)
