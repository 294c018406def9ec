"""Reading the rows of a spreadsheet."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.data.columns import MAX_TITLE_ROWS, match_columns
from audex_jax.data.formats.delimited import TableRow, trim_rows

SHEET_SUFFIXES = ("xlsx", "xlsm", "xls", "ods")


def read_sheet_rows(file: Path, text_name: str | None) -> Iterator[TableRow]:
    """The rows of the first sheet that has a header, or else of the first that has anything."""
    sheets = _read_sheets(file)
    if not sheets:
        return iter(())
    names_with_header = [name for name, rows in sheets.items() if _has_header(rows, text_name)]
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


def _has_header(rows: list[TableRow], text_name: str | None) -> bool:
    first_rows = rows[:MAX_TITLE_ROWS]
    return any("text" in match_columns(tuple(row.cells), text_name) for row in first_rows)


def _count_leading_blanks(row: TableRow) -> int:
    return min(index for index, cell in enumerate(row.cells) if cell)


def _cell_as_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)  # a spreadsheet holds the id 7 as 7.0
    return str(cell).replace("\u00a0", " ")
