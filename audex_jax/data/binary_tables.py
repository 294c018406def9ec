"""Reading the rows of Parquet files and of spreadsheets."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.data.columns import match_columns
from audex_jax.data.detection import MAX_TITLE_ROWS
from audex_jax.data.tables import TableRow, trim_rows

PARQUET_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class EmbeddedAudio(Mapping[str, Any]):
    """A cell of Hugging Face's audio column in a Parquet file, with its `bytes` and `path`.

    It is read on demand, since a corpus does not fit in memory.
    """

    file: Path
    column: str
    row_group: int
    row: int  # within the group

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def _read(self) -> dict[str, Any]:
        modified_at = self.file.stat().st_mtime_ns
        cells = _read_column(self.file, modified_at, self.column, self.row_group)
        fields = cells[self.row].as_py() or {}
        if fields.get("path"):
            fields["path"] = self.file.parent / fields["path"]
        return fields


@lru_cache(2)
def _read_column(file: Path, modified_at: int, column: str, row_group: int) -> Any:
    """One column of one row group. `modified_at` is in the cache's key, to notice a new file."""
    from pyarrow import parquet

    return parquet.ParquetFile(file).read_row_group(row_group, [column])[column]


def read_parquet_rows(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its number from 1. Its audio stays in the file."""
    try:
        import pyarrow
    except ImportError:
        raise InputError("Parquet needs an extra: in a clone, pip install '.[parquet]'") from None
    try:
        yield from enumerate(_read_row_groups(file), 1)
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {file} as Parquet: {error}") from None


def _read_row_groups(file: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet, types

    table = parquet.ParquetFile(file)
    schema = table.schema_arrow
    audio_columns = [field.name for field in schema if types.is_struct(field.type)]
    other_columns = [name for name in schema.names if name not in audio_columns]
    for row_group in range(table.num_row_groups):
        batches = table.iter_batches(PARQUET_BATCH_SIZE, [row_group], other_columns)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for index, fields in enumerate(rows):
            for column in audio_columns:
                fields[column] = EmbeddedAudio(file, column, row_group, index)
            yield fields


def read_sheet_rows(file: Path) -> Iterator[TableRow]:
    """The rows of the first sheet that has a header, or else of the first that has anything."""
    sheets = _read_sheets(file)
    if not sheets:
        return iter(())
    names_with_header = [name for name, rows in sheets.items() if _has_header(rows)]
    names = names_with_header or list(sheets)
    if len(names) > 1:
        warnings.warn(f"{file}: reading the sheet {names[0]}, and not {names[1]}", stacklevel=1)
    rows = sheets[names[0]]
    left_margin = min(_count_leading_blanks(row) for row in rows)
    return (TableRow(row.line, row.cells[left_margin:]) for row in rows)


def _read_sheets(file: Path) -> dict[str, list[TableRow]]:
    """The rows of each sheet that is not empty, by the sheet's name."""
    import python_calamine as calamine

    try:
        with file.open("rb") as stream:
            workbook = calamine.load_workbook(stream)
        tables = {
            name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
            for name in workbook.sheet_names
        }
    except calamine.CalamineError as error:
        raise InputError(f"cannot read {file} as a spreadsheet: {error}") from None

    sheets = {}
    for name, table in tables.items():
        all_rows = (
            TableRow(number, [_cell_as_text(cell) for cell in cells])
            for number, cells in enumerate(table, 1)
        )
        if rows := list(trim_rows(all_rows)):
            sheets[name] = rows
    return sheets


def _has_header(rows: list[TableRow]) -> bool:
    return any("text" in match_columns(tuple(row.cells)) for row in rows[:MAX_TITLE_ROWS])


def _count_leading_blanks(row: TableRow) -> int:
    return min(index for index, cell in enumerate(row.cells) if cell)


def _cell_as_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)  # a spreadsheet holds the id 7 as 7.0
    return str(cell).replace("\u00a0", " ")
