"""Tables whose columns are named by a header, or whose text the user has given a number."""

import re
from collections.abc import Iterator
from itertools import chain, repeat
from typing import NoReturn

from audex_jax.common.errors import InputError
from audex_jax.data.columns import (
    MAX_NAME_LENGTH,
    MAX_TITLE_ROWS,
    SPELLINGS,
    UNKNOWN,
    count_known_columns,
    describe_missing_text,
    is_audio_path,
    match_columns,
    name_values,
    normalize_name,
    warn_of_other_text_columns,
)
from audex_jax.data.formats.delimited import TableRow
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

ADVICE = (
    "Give --text-column with the name or the number of the text's field, "
    "or --format lines to speak each line whole"
)
# How rich text, HTML, XML, PDF, SubStation's subtitles and Praat's TextGrids start.
MARKUP = ("{\\rtf", "<!doctype", "<html", "<?xml", "%pdf", "[script info", 'file type = "')
# One or two words, any number that are joined, or a name that a program gives a column.
COLUMN_NAME = re.compile(
    r"(?:#? ?[^\W\d]{2,}(?:[ /#-]+\(?[^\W\d]+\)?)?)?|[a-z]+_\w+|(?i:col|column|v|field)? ?\d"
)
TWO_TIMES = re.compile(r"\|\d[\d.,:]*\|\d[\d.,:]*(\||$)")


def has_header(source: Source) -> bool:
    return source.delimiter is not None and _find_header(source) is not None


def refuse_unknown_header(source: Source) -> None:
    """Ask about a row of bare names if one is a text column's, or if it heads a table of texts."""
    rows = source.rows.head
    if rows and rows[0].cells[0].lower().startswith(MARKUP):
        raise InputError(f"{source.path} holds markup; save it as plain text")
    num_rows_of_names = sum(all(map(COLUMN_NAME.fullmatch, row.cells)) for row in rows[1:])
    heads_texts = source.delimiter is not None and 2 * num_rows_of_names < len(rows) - 1
    for index, (line, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
        names = tuple(cells if source.delimiter else re.split("[,;]", cells[0]))
        is_suspect = "text" in match_columns(names) or (index == 0 and heads_texts)
        if is_suspect and all(map(COLUMN_NAME.fullmatch, names)):
            question = f"is {', '.join(cells)!r:.100} a header or a sentence?"
            raise InputError(f"{source.origin(line)}: {question} {ADVICE}")


def read_by_header(source: Source) -> Iterator[ManifestRecord]:
    """Yield a record for each row below the header. A later header renames the columns."""
    header = _find_header(source)
    assert header is not None
    text_name = source.options.column
    number = source.options.column_number
    if number and number <= len(header.cells):
        text_name = header.cells[number - 1]
    warn_of_other_text_columns(header.cells, source.path, text_name)
    columns = match_columns(tuple(header.cells), text_name)
    if "text" not in columns:
        raise InputError(f"{source.path}: {describe_missing_text(header.cells, text_name)}")

    header_names = [normalize_name(cell) for cell in header.cells]
    text_names = {*SPELLINGS["text"], normalize_name(text_name or "text")}

    def is_later_header(row: TableRow) -> bool:
        """Whether `row` is a header too, as in files that were joined end to end."""
        short_cells = (cell for cell in row.cells if len(cell) < MAX_NAME_LENGTH)
        if not any(normalize_name(cell) in text_names for cell in short_cells):
            return False
        is_repeated = [normalize_name(cell) for cell in row.cells] == header_names
        return is_repeated or _is_header(row, source, is_first=False)

    for row in source.rows.all:
        if row.line <= header.line:
            continue
        if is_later_header(row):
            columns = match_columns(tuple(row.cells), text_name)
        elif len(row.cells) > len(columns):
            fault = (
                f"more fields than the header's {len(columns)}; "
                f"a text that holds {source.delimiter!r} needs quotation marks, in a CSV file"
            )
            yield ManifestRecord(source.origin(row.line), {}, fault=fault)
        else:
            fields = name_values(columns, chain(row.cells, repeat("")))
            yield ManifestRecord(source.origin(row.line), fields)


def read_by_number(source: Source) -> Iterator[ManifestRecord]:
    """Take the text from the column that the user numbered, and the id from the first."""
    number = source.options.column_number
    for line, cells in source.rows.all:
        if not number:
            message = describe_missing_text(cells, source.options.column)
            raise InputError(f"{source.origin(line)}: {message}")
        columns = ["id", *[UNKNOWN] * max(number, len(cells))]
        if len(cells) > 1 and is_audio_path(cells[1]):
            columns[1] = "audio"
        columns[number - 1] = "text"
        fields = name_values(columns, chain(cells, repeat("")))
        if TWO_TIMES.search("|".join(cells)):
            fields["audio"] = _refuse_unnamed_times
        yield ManifestRecord(source.origin(line), fields)


def _refuse_unnamed_times() -> NoReturn:
    """Stands for a row's audio, so that its text can still be read."""
    raise InputError("two fields may be times; add a header that names them start and end")


def _find_header(source: Source) -> TableRow | None:
    """The first row that names the columns. Titles may come before it."""
    for index, row in enumerate(source.rows.head[:MAX_TITLE_ROWS]):
        if _is_header(row, source, is_first=index == 0):
            return row
    return None


def _is_header(row: TableRow, source: Source, *, is_first: bool) -> bool:
    columns = match_columns(tuple(row.cells), source.options.column_name)
    # Further down, one known name among others could be a sentence that reads "text".
    is_text_enough = is_first or source.options.column is not None
    return "text" in columns and (is_text_enough or count_known_columns(columns) > 1)
