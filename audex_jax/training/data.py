"""Reading rows one at a time, from a manifest or from Python."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from more_itertools import first

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.data.readers import iterate_python_rows, read_records
from audex_jax.data.records import ManifestOptions, ManifestRecord
from audex_jax.training.rows import (
    PreferencePair,
    TrainingRow,
    has_pair,
    parse_manifest_row,
    parse_python_row,
)

Data = StrPath | Iterable[Any]  # a manifest, a prepared corpus, or rows
Kind = Literal["speech", "pairs", "prompts"]  # what each row has besides its text, if anything


class UnparsedRow(NamedTuple):
    """A row whose values and files have not been looked at yet."""

    origin: str  # the file and line, for messages
    parse: Callable[[], TrainingRow]


class RowSource:
    """The rows of a manifest or a list, which can be read any number of times.

    They are of the `kind` that is asked for, unless they `may_be_pairs` and the first one is.
    """

    def __init__(
        self, data: Data, options: ManifestOptions, kind: Kind, *, may_be_pairs: bool
    ) -> None:
        self._options = options
        self._path = data if isinstance(data, str | os.PathLike) else None
        self._entries: Iterable[Any] = ()
        if self._path is None:
            entries = iterate_python_rows(data)
            is_rereadable = hasattr(entries, "__getitem__")  # as a generator or its bar is not
            self._entries = entries if is_rereadable else list(entries)

        first_entry = first(self._read_entries(), default=None)
        if first_entry is None:
            raise InputError(f"{self._path or 'the data'} has no rows")
        _, entry = first_entry
        self.first_record: ManifestRecord | None = None if self._path is None else entry
        self.kind: Kind = "pairs" if may_be_pairs and has_pair(entry) else kind

    def __iter__(self) -> Iterator[UnparsedRow]:
        for origin, entry in self._read_entries():
            yield UnparsedRow(origin, partial(self._parse, origin, entry))

    def _read_entries(self) -> Iterator[tuple[str, Any]]:
        """Yield each row's origin, with its record or what the list holds."""
        if self._path is None:
            for index, entry in enumerate(self._entries):
                yield f"row {index}", entry
        else:
            for record in read_records(self._path, self._options, keeps_faults=True):
                yield record.origin, record

    def _parse(self, origin: str, entry: Any) -> TrainingRow:
        is_prompt = self.kind != "speech"
        if self._path is None:
            row = parse_python_row(entry, origin, self._options.column, is_prompt=is_prompt)
        elif entry.fault:
            raise InputError(entry.fault)
        else:
            row = parse_manifest_row(entry, is_prompt=is_prompt)
        is_pair = isinstance(row.spoken, PreferencePair)
        if is_pair != (self.kind == "pairs"):
            first_has = "has not" if is_pair else "has"
            raise InputError(
                f"give preferred and rejected in every row or in none; the first row {first_has}"
            )
        return row
