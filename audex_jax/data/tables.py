"""Splitting delimited text into rows, as spreadsheets and people write it."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from audex_jax.common.errors import InputError

# A spreadsheet quotes a whole field. Any other quotation mark in a TSV is part of the text.
TSV_FIELD = re.compile(r'(?:"(?P<quoted>(?:[^"\t]|"")*)"|(?P<bare>[^\t\n]*))(?P<ending>\t|\n|\Z)')
UNCLOSED_TSV_FIELD = re.compile(r'(?:\A|\t)"(?:[^"\t]|"")*\Z')
MAX_FIELD_LINES = 100
LIST_SEPARATOR = re.compile(r"(?<!<)\|(?!>)")  # the bars of a `<|tag|>` do not count
QUOTED_LIST_CELL = re.compile(r'"(?P<content>(?:[^"]|"")*)"')


class TableRow(NamedTuple):
    """The cells of a row, with the number of the line on which it starts."""

    line: int
    cells: list[str]


def split_into_rows(lines: Iterable[str], delimiter: str, file: Path) -> Iterator[TableRow]:
    """The rows of a list separated by `|`, of a TSV file, or of a CSV file."""
    if delimiter == "|":
        rows = _parse_list(lines)
    elif delimiter == "\t":
        rows = _parse_tsv(lines)
    else:
        rows = _parse_csv(lines, delimiter, file)
    return trim_rows(rows)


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
        cells = LIST_SEPARATOR.split(line.strip())
        # Quotation marks are part of the text, unless a CSV writer put them there. A quoted id
        # shows that, and so do doubled marks.
        is_id_quoted = QUOTED_LIST_CELL.fullmatch(cells[0]) is not None
        for index, cell in enumerate(cells):
            match = QUOTED_LIST_CELL.fullmatch(cell)
            if match and (is_id_quoted or '""' in match["content"]):
                cells[index] = _unescape_quotes(match["content"])
        yield TableRow(number, cells)


def _parse_tsv(lines: Iterable[str]) -> Iterator[TableRow]:
    line = 1
    first_line_of_row = 1
    for text in _join_unclosed_fields(lines):
        cells = []
        for field in TSV_FIELD.finditer(text):
            if field["quoted"] is None:
                cells.append(field["bare"])
            else:
                cells.append(_unescape_quotes(field["quoted"]))
            line += field.group().count("\n")
            if field["ending"] != "\t":
                yield TableRow(first_line_of_row, cells)
                first_line_of_row = line
                cells = []


def _join_unclosed_fields(lines: Iterable[str]) -> Iterator[str]:
    """Yield `lines`, joined for as long as a quoted field may be open."""
    text = ""
    for line in lines:
        text += line
        if not UNCLOSED_TSV_FIELD.search(text) or text.count("\n") > MAX_FIELD_LINES:
            yield text
            text = ""
    yield text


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


def _unescape_quotes(text: str) -> str:
    return text.replace('""', '"')
