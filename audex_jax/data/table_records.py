"""Which column of a table holds what: from its header, or else from what its cells look like."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

from more_itertools import spy

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError, located
from audex_jax.data.columns import (
    COLUMN_SPELLINGS,
    UNKNOWN,
    count_known_columns,
    describe_missing_text,
    match_columns,
    normalize_name,
    warn_of_other_text_columns,
)
from audex_jax.data.detection import ID_PATTERN, MAX_TITLE_ROWS, SAMPLED_ROWS
from audex_jax.data.records import ManifestRecord
from audex_jax.data.tables import TableRow

# Without a header the number of fields gives their meaning, as in seed-tts-eval's lists.
COLUMNS_BY_WIDTH: dict[int, tuple[str, ...]] = {
    1: ("text",),
    2: ("id", "text"),
    3: ("id", "text", "ref_audio"),
    4: ("id", "ref_text", "ref_audio", "text"),
    5: ("id", "ref_text", "ref_audio", "text", "audio"),
}
LJSPEECH_COLUMNS_BY_WIDTH: dict[int, tuple[str, ...]] = {
    2: ("id", "text"),
    3: ("id", UNKNOWN, "text"),  # the third field is the normalised text
}
LJSPEECH_SAMPLED_ROWS = 20
MAX_NAME_LENGTH = 40  # of a column, to spare normalising each sentence
HEADING = re.compile(r"#? ?[^\W\d][\w ./()#-]{1,30}")
HEADER_ADVICE = "add a header row that names the columns (id, text, ref_audio, ref_text)"


def read_table_records(
    rows: Iterator[TableRow],
    file: Path,
    *,
    delimiter: str,
    text_column: str | None,
    layout: str | None = None,
) -> Iterator[ManifestRecord]:
    """Yield a record for each row of a table.

    Args:
        rows: The table, with any titles and header.
        file: Where it is from, for messages.
        delimiter: What its cells were split at.
        text_column: The name or the number of the text's column, if the user gave one.
        layout: `lst` or `ljspeech`, if the user said so.
    """
    sample, rows = spy(rows, SAMPLED_ROWS)
    if not sample:
        return
    header = _find_header(sample, text_column)
    text_number = _column_number(text_column)
    if header:
        yield from _read_with_header(rows, header, file, delimiter, text_column)
    elif text_number:
        yield from _read_numbered_column(rows, text_number, file)
    elif text_column:
        message = describe_missing_text(sample[0].cells, text_column)
        raise InputError(f"{file}, line {sample[0].line}: {message}")
    else:
        if not layout:
            _refuse_unknown_header(sample, file)
        yield from _read_without_header(rows, sample, file, delimiter, layout)


def _column_number(text_column: str | None) -> int | None:
    """`text_column` as a number from 1, unless it is a name."""
    return int(text_column) if text_column and text_column.isdecimal() else None


def _find_header(sample: list[TableRow], text_column: str | None) -> TableRow | None:
    """The first row that names the columns. Titles may come before it."""
    text_name = None if _column_number(text_column) else text_column
    for index, row in enumerate(sample[:MAX_TITLE_ROWS]):
        if _is_header(row, text_name, is_text_enough=index == 0 or bool(text_column)):
            return row
    return None


def _is_header(row: TableRow, text_name: str | None, *, is_text_enough: bool) -> bool:
    columns = match_columns(tuple(row.cells), text_name)
    if "text" not in columns:
        return False
    # One known name among others could be a sentence that reads "text".
    return is_text_enough or count_known_columns(columns) > 1


def _read_with_header(
    rows: Iterator[TableRow], header: TableRow, file: Path, delimiter: str, text_column: str | None
) -> Iterator[ManifestRecord]:
    text_number = _column_number(text_column)
    if text_number and text_number <= len(header.cells):
        text_column = header.cells[text_number - 1]
    warn_of_other_text_columns(header.cells, file, text_column)
    columns = match_columns(tuple(header.cells), text_column)
    if "text" not in columns:
        raise InputError(f"{file}: {describe_missing_text(header.cells, text_column)}")

    header_names = [normalize_name(cell) for cell in header.cells]
    text_names = {*COLUMN_SPELLINGS["text"], normalize_name(text_column or "")}

    def is_later_header(row: TableRow) -> bool:
        """Whether `row` is a header too, as in files that were joined end to end."""
        short_cells = (cell for cell in row.cells if len(cell) < MAX_NAME_LENGTH)
        if not any(normalize_name(cell) in text_names for cell in short_cells):
            return False
        if [normalize_name(cell) for cell in row.cells] == header_names:
            return True
        text_name = None if text_number else text_column
        return _is_header(row, text_name, is_text_enough=bool(text_column))

    for row in rows:
        if row.line <= header.line:
            continue
        if is_later_header(row):
            columns = match_columns(tuple(row.cells), text_column)
            continue
        origin = f"{file}, line {row.line}"
        if len(row.cells) > len(columns):
            fault = (
                f"more fields than the header's {len(columns)}; "
                f"put text that holds {delimiter!r} in quotation marks"
            )
            yield ManifestRecord(origin, {}, fault=fault)
            continue
        fields = dict(zip(columns, row.cells, strict=False))
        yield ManifestRecord(origin, {"text": ""} | fields)


def _read_numbered_column(
    rows: Iterator[TableRow], text_number: int, file: Path
) -> Iterator[ManifestRecord]:
    """Take the text from the column of this number, and the id from the first column."""
    for line, cells in rows:
        fields = {"text": cells[text_number - 1] if text_number <= len(cells) else ""}
        if text_number > 1:
            fields["id"] = cells[0]
        yield ManifestRecord(f"{file}, line {line}", fields)


def _read_without_header(
    rows: Iterator[TableRow], sample: list[TableRow], file: Path, delimiter: str, layout: str | None
) -> Iterator[ManifestRecord]:
    if not layout and _looks_like_ljspeech(sample):
        layout = "ljspeech"
    columns_by_width = LJSPEECH_COLUMNS_BY_WIDTH if layout == "ljspeech" else COLUMNS_BY_WIDTH

    # A list may mix widths. In a table that means a stray or missing delimiter.
    if delimiter == "|" or layout == "ljspeech":
        allowed_widths = columns_by_width.keys() - {1}
    else:
        allowed_widths = columns_by_width.keys() & {len(sample[0].cells)}

    for line, cells in rows:
        origin = f"{file}, line {line}"
        width = len(cells)
        if width not in allowed_widths:
            fault = f"cannot tell what {width} field(s) mean; {HEADER_ADVICE}"
            yield ManifestRecord(origin, {}, fault=fault)
            continue
        with located(origin):
            if width > 1:
                _check_id(cells[0], delimiter)
            if width > 2 and not layout and cells[2] and not _is_audio_path(cells[2]):
                raise InputError(
                    f"is field 2 or field {width} the text? Give its number as --text-column"
                )
        yield ManifestRecord(origin, dict(zip(columns_by_width[width], cells, strict=True)))


def _check_id(cell: str, delimiter: str) -> None:
    """Refuse a first field that could be text rather than an id."""
    # Before a comma or a semicolon, even one plain word may be the start of a sentence.
    pattern = ID_PATTERN if delimiter in (",", ";") else r"\S+"
    if not re.fullmatch(pattern, cell) and not _is_audio_path(cell):
        raise InputError(
            f"is {cell!r:.40} an id or text? "
            f"Give the text's number as --text-column, or {HEADER_ADVICE}"
        )


def _looks_like_ljspeech(sample: list[TableRow]) -> bool:
    """Whether most rows of three fields hold an id, a text, and nearly that text again."""
    triples = [row.cells for row in sample if len(row.cells) == 3]
    if any(_is_audio_path(cells[2]) for cells in triples):
        return False
    are_similar = [
        SequenceMatcher(None, raw.lower(), normalized.lower()).ratio() > 0.5
        for _, raw, normalized in triples[:LJSPEECH_SAMPLED_ROWS]
    ]
    return sum(are_similar) > len(are_similar) / 2


def _refuse_unknown_header(sample: list[TableRow], file: Path) -> None:
    """Ask what the first row is, if it looks like a header whose names we do not know.

    A header has a short name in each cell, over digits or whole sentences.
    """
    first_row, *later_rows = sample
    names = [cell for cell in first_row.cells if cell]
    if not all(HEADING.fullmatch(name) and _could_be_name(name) for name in names):
        return
    for index, name in enumerate(first_row.cells):
        cells_below = [row.cells[index] for row in later_rows if index < len(row.cells)]
        if _differs_from_cells_below(name, cells_below):
            raise InputError(
                f"{file}, line {first_row.line}: is {', '.join(names)!r:.100} a header or a "
                "sentence? Give --text-column with the text's name if it is a header, or else "
                "with its number"
            )


def _differs_from_cells_below(name: str, cells_below: list[str]) -> bool:
    # Two words over phrases without digits or punctuation may just be the shortest phrase.
    if " " in name and not any(_has_digit_or_final_punctuation(cell) for cell in cells_below):
        return False
    num_names_below = sum(_could_be_name(cell) for cell in cells_below)
    return num_names_below < len(cells_below) / 2


def _could_be_name(cell: str) -> bool:
    has_three_words = re.search(r"\S \S+ \S", cell)
    return not has_three_words and not _has_digit_or_final_punctuation(cell)


def _has_digit_or_final_punctuation(cell: str) -> bool:
    return re.search(r"\d|[^\w)]$", cell) is not None


def _is_audio_path(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)
