"""Splitting delimited text into rows, as spreadsheets and people write it."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from audex_jax.common.errors import InputError

# A spreadsheet quotes a whole field. Any other quotation mark in a TSV is part of the text.
TSV_FIELD = re.compile(r'(?:"((?:[^"\t]|"")*)"|([^\t\n]*))(\t|\n|\Z)')
LIST_SEPARATOR = re.compile(r"(?<!<)\|(?!>)")  # the bars of a `<|tag|>` do not count


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(text: str, delimiter: str, origin: str) -> list[Row]:
    """The rows that are not blank, with the space around each cell removed."""
    rows: Iterator[Row]
    if delimiter == "|":
        rows = (Row(n, LIST_SEPARATOR.split(line)) for n, line in enumerate(text.split("\n"), 1))
    else:
        rows = _tab_rows(text) if delimiter == "\t" else _csv_rows(text, delimiter, origin)
    trimmed = (Row(row.line, [cell.strip() for cell in row.cells]) for row in rows)
    return [row for row in trimmed if any(row.cells)]


def _tab_rows(text: str) -> Iterator[Row]:
    start = line = 1
    cells = []
    for match in TSV_FIELD.finditer(text):
        quoted, bare, ending = match.groups()
        cells.append(bare if quoted is None else quoted.replace('""', '"'))
        line += match[0].count("\n")
        if ending != "\t":
            yield Row(start, cells)
            start, cells = line, []


def _csv_rows(text: str, delimiter: str, origin: str) -> Iterator[Row]:
    # Spaces after a closing quotation mark are harmless, but strict parsing would stop at them.
    text = re.sub(rf'(?<=[^"]")[ ]+(?={delimiter}|$)', "", text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{origin}, line {start}: bad quoting ({error})") from None
