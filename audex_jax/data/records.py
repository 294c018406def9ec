"""The options for reading a manifest, and the record that each of its rows becomes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from audex_jax.common.errors import InputError

FORMATS = ("lines", "csv", "tsv", "lst", "ljspeech", "jsonl", "kaldi", "parquet", "xlsx")


@dataclass(frozen=True)
class ManifestOptions:
    """How to read a manifest that could mean two things."""

    format: str | None = None
    text_column: str | int | None = None  # its name, or its number from 1
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(
                f"format should be one of {', '.join(FORMATS)}, not {self.format!r:.40}"
            )
        if self.column == "0":
            raise InputError("text_column is a name, or a number from 1")

    @property
    def column(self) -> str | None:
        """`text_column` as a string."""
        return None if self.text_column is None else str(self.text_column)


class ManifestRecord(NamedTuple):
    """One row of a manifest, before its values are validated."""

    origin: str  # the file and line, for messages
    fields: dict[str, Any]  # under the standard names of the columns
    folder: Path = Path()  # where its relative paths start
    fault: str | None = None  # why the row has no fields, in a file that is otherwise sound
