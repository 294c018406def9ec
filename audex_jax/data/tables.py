"""Splitting delimited text into rows, as spreadsheets and people write it."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from audex_jax.common.errors import InputError

# A spreadsheet quotes a whole field. Any other quotation mark in a TSV is part of the text.
TSV_FIELD = re.compile(r'(?:"((?:[^"\t]|"")*)"|([^\t\n]*))(\t|\n|\Z)')
OPEN_FIELD, MAX_FIELD_LINES = re.compile(r'(?:\A|\t)"(?:[^"\t]|"")*\Z'), 100
LIST_SEPARATOR = re.compile(r"(?<!<)\|(?!>)")  # the bars of a `<|tag|>` do not count


class TableRow(NamedTuple):
    line: int
    cells: list[str]


def read_rows(lines: Iterable[str], delimiter: str, origin: str) -> Iterator[TableRow]:
    if delimiter == "|":
        return trimmed(TableRow(n, _list_cells(line)) for n, line in enumerate(lines, 1))
    return trimmed(_tab_rows(lines) if delimiter == "\t" else _csv_rows(lines, delimiter, origin))


def trimmed(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    """The rows that are not blank, without the space around a cell or empty cells at the end."""
    for line, cells in rows:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield TableRow(line, cells)


def _list_cells(line: str) -> list[str]:
    """Quotation marks are part of the text, unless they show that a CSV writer put them there."""
    cells = LIST_SEPARATOR.split(line.strip())
    quoted = [re.fullmatch(r'"((?:[^"]|"")*)"', cell) for cell in cells] if '"' in line else []
    for index, match in enumerate(quoted):
        if match and (quoted[0] or '""' in match[1]):
            cells[index] = match[1].replace('""', '"')
    return cells


def _tab_rows(lines: Iterable[str]) -> Iterator[TableRow]:
    start = line = 1
    for text in _whole_fields(lines):
        cells = []
        for match in TSV_FIELD.finditer(text):
            quoted, bare, ending = match.groups()
            cells.append(bare if quoted is None else quoted.replace('""', '"'))
            line += match[0].count("\n")
            if ending != "\t":
                yield TableRow(start, cells)
                start, cells = line, []


def _whole_fields(lines: Iterable[str]) -> Iterator[str]:
    """Lines, joined while a quoted field may be open."""
    text = ""
    for line in lines:
        text += line
        if not OPEN_FIELD.search(text) or text.count("\n") > MAX_FIELD_LINES:
            yield text
            text = ""
    yield text


def _csv_rows(lines: Iterable[str], delimiter: str, origin: str) -> Iterator[TableRow]:
    # Spaces after a closing quotation mark are harmless, but strict parsing would stop at them.
    padding = re.compile(rf'(?<=[^"]")[ ]+(?={delimiter}|$)')
    lines = (padding.sub("", line) if '" ' in line else line for line in lines)
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield TableRow(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{origin}, line {start}: bad quoting ({error})") from None
