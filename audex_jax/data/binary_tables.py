"""The rows of Parquet files and of spreadsheets."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.data.columns import MAX_TITLE_ROWS, columns_of
from audex_jax.data.tables import TableRow, trimmed


@dataclass(frozen=True, eq=False)
class EmbeddedAudio(Mapping[str, Any]):
    """Hugging Face's audio column, read only when it is wanted: a corpus does not fit in memory."""

    file: Path
    column: str
    group: int
    row: int

    @property
    def _fields(self) -> dict[str, Any]:
        version = self.file.stat().st_mtime_ns
        fields = _column(self.file, version, self.column, self.group)[self.row].as_py() or {}
        return (
            fields | {"path": self.file.parent / fields["path"]} if fields.get("path") else fields
        )

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


@lru_cache(2)
def _column(file: Path, version: int, name: str, group: int) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file).read_row_group(group, [name])[name]


def parquet_rows(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise InputError("Parquet needs an extra: in a clone, pip install '.[parquet]'") from None
    try:
        table, number = parquet.ParquetFile(file), 0
        schema = table.schema_arrow
        clips = [own.name for own in schema if pyarrow.types.is_struct(own.type)]
        plain = [name for name in schema.names if name not in clips]
        for group in range(table.num_row_groups):
            batches = table.iter_batches(1024, [group], plain)
            for row, fields in enumerate(own for batch in batches for own in batch.to_pylist()):
                number += 1
                yield (
                    number,
                    fields | {name: EmbeddedAudio(file, name, group, row) for name in clips},
                )
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {file} as Parquet: {error}") from None


def sheet_rows(file: Path) -> Iterator[TableRow]:
    """Of the first sheet that has a header, or else of the first that has anything."""
    import python_calamine as calamine

    try:
        with file.open("rb") as stream:
            book = calamine.load_workbook(stream)
        tables = {n: book.get_sheet_by_name(n).to_python(False) for n in book.sheet_names}
    except calamine.CalamineError as error:
        raise InputError(f"cannot read {file} as a spreadsheet: {error}") from None
    sheets = {
        name: rows
        for name, table in tables.items()
        if (
            rows := list(
                trimmed(TableRow(n, list(map(_as_text, own))) for n, own in enumerate(table, 1))
            )
        )
    }
    headed = [
        name
        for name, rows in sheets.items()
        if any("text" in columns_of(tuple(row.cells)) for row in rows[:MAX_TITLE_ROWS])
    ]
    if len(names := headed or list(sheets)) > 1:
        warnings.warn(f"{file}: reading the sheet {names[0]}, and not {names[1]}", stacklevel=1)
    rows = sheets[names[0]] if names else []
    margin = min((next(n for n, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    return (TableRow(row.line, row.cells[margin:]) for row in rows)


def _as_text(cell: Any) -> str:
    """A spreadsheet holds the id 7 as 7.0."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return str(int(cell) if is_whole else cell).replace("\u00a0", " ")
