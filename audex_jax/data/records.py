"""The options for reading a manifest, and the record that each of its rows becomes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from audex_jax.common.errors import InputError

SHOWN_LENGTH = 80  # of each value in a record's description


@dataclass(frozen=True)
class ManifestOptions:
    """How to read a manifest that could mean two things."""

    format: str | None = None
    text_column: str | int | None = None  # its name, or its number from 1
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.column_number == 0:
            raise InputError("text_column is a name, or a number from 1")

    @property
    def column(self) -> str | None:
        """`text_column` as a string."""
        return None if self.text_column is None else str(self.text_column)

    @property
    def column_number(self) -> int | None:
        """`text_column`, if it is a number."""
        return int(self.column) if self.column and self.column.isdecimal() else None

    @property
    def column_name(self) -> str | None:
        """`text_column`, if it is a name."""
        return self.column if self.column_number is None else None


class ManifestRecord(NamedTuple):
    """One row of a manifest, before its values are validated."""

    origin: str  # the file and line, for messages
    fields: dict[str, Any]  # under the standard names of the columns
    folder: Path = Path()  # where its relative paths start
    fault: str | None = None  # why the row has no fields, in a file that is otherwise sound
    layout: str = ""  # the name of the one that it was read by

    def describe(self) -> str:
        """One line that shows how the row was understood."""
        values = []
        for name, value in self.fields.items():
            is_plain = isinstance(value, str | int | float | Path | dict) and value != ""
            if is_plain and not name.startswith("unread"):
                values.append(f"{name} {_shorten(value)}")
        return f"{self.origin}, read as {self.layout}: {self.fault or ', '.join(values)}"


def _shorten(value: Any) -> str:
    shown = repr(str(value).strip()) if isinstance(value, str | Path) else repr(value)
    return shown if len(shown) <= SHOWN_LENGTH else f"{shown[:SHOWN_LENGTH]}…"
