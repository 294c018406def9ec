"""Splitting delimited text into rows, as spreadsheets and people write it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from more_itertools import consume, peekable

from audex_jax.common.errors import InputError
from audex_jax.data.columns import MAX_TITLE_ROWS, count_known_columns, match_columns
from audex_jax.data.records import ManifestOptions

USUAL_DELIMITERS = {"csv": ",", "tsv": "\t", "lst": "|", "ljspeech": "|"}
MAX_FIELD_LINES = 100
BAR = r"(?<!<)\|(?!>)"  # those of a `<|tag|>` do not count
TAB_OR_BAR = re.compile(rf"(\t|{BAR})(?!$)")
AFTER_ID = re.compile(r"(?:(?>[^\s,;|]*?(?:[\d_]|\.\w))[^\s,;|]*+|\w) ?([,;])")
QUOTED_CELL = re.compile(r'"(?P<content>(?:[^"]|"")*)"')


class TableRow(NamedTuple):
    """The cells of a row, with the number of the line on which it starts."""

    line: int
    cells: list[str]


def find_delimiter(head: list[str], kind: str, options: ManifestOptions) -> str | None:
    """The delimiter of a header, or else that which ends the first cell of half the lines.

    Failing both, it is the usual one for this `kind` of file, if that is a table at all.
    """
    if kind == "lines":
        return None
    usual = USUAL_DELIMITERS.get(kind, "," if options.column else None)
    for line, delimiter in product(head[:MAX_TITLE_ROWS], ",;\t|"):
        columns = match_columns(tuple(line.split(delimiter)), options.column_name)
        # "Audio, text, and so on" is prose, unless the file is known to be a table.
        is_unlike_prose = count_known_columns(columns) > 1 and f"{delimiter} " not in line
        if "text" in columns and len(columns) > 1 and (usual or is_unlike_prose):
            return delimiter

    matches = ((usual and AFTER_ID.match(line)) or TAB_OR_BAR.search(line) for line in head)
    counts = Counter(match[1] for match in matches if match)
    return next((found for found, count in counts.most_common() if 2 * count >= len(head)), usual)


def split_into_rows(
    lines: Iterable[str], delimiter: str | None, file: Path, is_declared: bool
) -> Iterator[TableRow]:
    """The rows of a list separated by `|`, of a TSV or CSV file, or of lines that are not split.

    A quotation that may have joined several rows is an error, unless the format `is_declared`.
    """
    if delimiter is None:
        return trim_rows(TableRow(number, [line]) for number, line in enumerate(lines, 1))
    if delimiter == "|":
        return trim_rows(_parse_list(lines))
    rows = _parse_tsv(lines) if delimiter == "\t" else _parse_csv(lines, delimiter, file)
    rows = trim_rows(rows)
    return rows if is_declared else _refuse_joined_rows(rows, delimiter, file)


def trim_rows(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    """Drop blank rows, the space around each cell, and empty cells at the end of a row."""
    for row in rows:
        cells = [cell.strip() for cell in row.cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield TableRow(row.line, cells)


def _parse_list(lines: Iterable[str]) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        cells = re.split(BAR, line.strip())
        # Quotation marks are part of the text, unless a CSV writer put them there. A quoted id
        # shows that, and so do doubled marks.
        is_id_quoted = QUOTED_CELL.fullmatch(cells[0]) is not None
        for index, cell in enumerate(cells):
            match = QUOTED_CELL.fullmatch(cell)
            if match and (is_id_quoted or '""' in match["content"]):
                cells[index] = match["content"].replace('""', '"')
        yield TableRow(number, cells)


def _parse_tsv(lines: Iterable[str]) -> Iterator[TableRow]:
    """Yield each row as a spreadsheet would have quoted it, or else with its marks as text."""
    lines = peekable(lines)
    number = 1
    for line in lines:
        cells = line.split("\t")
        num_lines = 1
        if '"' in line:
            reader = csv.reader(chain([line], lines[:MAX_FIELD_LINES]), "excel-tab", strict=True)
            try:
                unquoted = next(reader)
            except csv.Error:
                unquoted = cells
            if unquoted is not cells and not any("\t" in cell for cell in unquoted):
                cells = unquoted
                num_lines = reader.line_num
        yield TableRow(number, cells)
        consume(lines, num_lines - 1)
        number += num_lines


def _parse_csv(lines: Iterable[str], delimiter: str, file: Path) -> Iterator[TableRow]:
    # Spaces after a closing quotation mark are harmless, but strict parsing would stop at them.
    padding = re.compile(rf'(?<=[^"]")[ ]+(?={delimiter}|$)')
    lines = (padding.sub("", line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    first_line_of_row = 1
    try:
        for cells in reader:
            yield TableRow(first_line_of_row, cells)
            first_line_of_row = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {first_line_of_row}: bad quoting ({error})") from None


def _refuse_joined_rows(rows: Iterator[TableRow], delimiter: str, file: Path) -> Iterator[TableRow]:
    """Yield `rows`, unless a cell of several lines could hold one row's end and another's start."""
    for row in rows:
        for index, cell in enumerate(row.cells):
            if "\n" not in cell:
                continue
            lines = cell.split("\n")
            could_end_row = lines[0].count(delimiter) >= len(row.cells) - 1 - index
            could_start_row = lines[-1].count(delimiter) >= index
            if could_end_row and could_start_row:
                raise InputError(
                    f"{file}, line {row.line}: one quotation joins {len(lines)} lines into one "
                    "text. Mend its quotation marks, or give --format csv if that is meant"
                )
        yield row
