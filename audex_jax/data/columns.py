"""Which column of a table holds what: from its header, or else from what its cells look like."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple

from more_itertools import spy

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError
from audex_jax.data.tables import TableRow

# Of several spellings, the first listed wins.
COLUMN_NAMES = {
    "id": "id utt utt_id utterance_id key",
    "name": "name",  # of the row, or of its speaker
    "text": "text sentence target_text gen_text transcript transcription normalized_text "
    "text_normalized normalized_transcription raw_text raw_transcription sentences texts txt",
    "ref_text": "ref_text prompt_text reference_text",
    "ref_audio": "ref_audio prompt_wav prompt_audio reference_audio ref_wav",
    # These are for training.
    "audio": "audio wav audio_path wav_path audio_filepath file_name path file filename "
    "wav_filename audio_file",
    "offset": "offset",
    "duration": "duration",
    "frames": "frames codes",
    "words": "words",
    "preferred": "preferred chosen preferred_audio chosen_audio preferred_frames chosen_frames",
    "rejected": "rejected rejected_audio rejected_frames",
}
# Without a header the number of fields gives their meaning, as in seed-tts-eval's lists.
LAYOUTS = {
    1: ("text",),
    2: ("id", "text"),
    3: ("id", "text", "ref_audio"),
    4: ("id", "ref_text", "ref_audio", "text"),
    5: ("id", "ref_text", "ref_audio", "text", "audio"),
}
LJSPEECH = {2: ("id", "text"), 3: ("id", "", "text")}  # the third field is the normalised text
MAX_TITLE_ROWS, SAMPLED_ROWS = 10, 1000
ID_LIKE = r"(?:[^\s,;]*[\d_-][^\s,;]*|\w)"
HEADING = re.compile(r"#? ?[^\W\d][\w ./()#-]{1,30}")
ADVICE = "add a header row that names the columns (id, text, ref_audio, ref_text)"


class ManifestRecord(NamedTuple):
    origin: str  # the file and line, for messages
    fields: dict[str, Any]


@lru_cache(64)
def columns_of(header: tuple[str, ...], text_column: str | None = None) -> tuple[str, ...]:
    """Our name for each column, or an empty one."""
    names, columns = list(map(_plain, header)), [""] * len(header)
    for column, spellings in COLUMN_NAMES.items():
        wanted = [_plain(text_column)] if column == "text" and text_column else spellings.split()
        free = (names.index(own) for own in wanted if own in names)
        if (index := next((at for at in free if columns[at] != "text"), None)) is not None:
            columns[index] = column
    return tuple(columns)


def named(fields: Mapping[Any, Any], text_column: str | None) -> dict[str, Any]:
    """`fields` under our names, without the others."""
    header = tuple(map(str, fields))
    if "text" not in (columns := columns_of(header, text_column)):
        raise InputError(_no_text(header, text_column))
    return {name: value for name, value in zip(columns, fields.values(), strict=True) if name}


def note_other_texts(header: Sequence[str], origin: str, text_column: str | None) -> None:
    spellings, names = COLUMN_NAMES["text"].split(), list(map(_plain, header))
    if (
        not text_column
        and len(texts := sorted(filter(spellings.__contains__, names), key=spellings.index)) > 1
    ):
        message = f"{origin}: speaking the column {texts[0]}; --text-column may name {texts[1]}"
        warnings.warn(message, stacklevel=1)


def table_records(
    rows: Iterator[TableRow], origin: str, delimiter: str, kind: str | None, text_column: str | None
) -> Iterator[ManifestRecord]:
    """`kind` is `lst` or `ljspeech` if the user said so. `text_column` is a name or a number."""
    head, rows = spy(rows, SAMPLED_ROWS)
    number = int(text_column) if text_column and text_column.isdecimal() else None

    def is_header(row: TableRow, is_first: bool) -> bool:
        columns = set(columns_of(tuple(row.cells), None if number else text_column))
        # One known name among others could be a sentence that reads "text".
        return "text" in columns and (is_first or bool(text_column) or len(columns - {""}) > 1)

    header = next((row for row in head[:MAX_TITLE_ROWS] if is_header(row, row is head[0])), None)
    if head and not header and text_column and not number:
        raise InputError(f"{origin}, line {head[0].line}: {_no_text(head[0].cells, text_column)}")
    if head and not header and not number:
        _refuse_unknown_header(head, origin, kind)
    if not header:
        yield from _headless_records(head, rows, origin, delimiter, kind, number)
        return
    if number:
        text_column = header.cells[number - 1] if number <= len(header.cells) else text_column
    note_other_texts(header.cells, origin, text_column)
    columns = columns_of(tuple(header.cells), text_column)
    if "text" not in columns:
        raise InputError(f"{origin}: {_no_text(header.cells, text_column)}")
    text_names = {*COLUMN_NAMES["text"].split(), _plain(text_column or "")}
    for row in (own for own in rows if own.line > header.line):
        may_be_header = any(len(cell) < 40 and _plain(cell) in text_names for cell in row.cells)
        if may_be_header and (
            is_header(row, False) or list(map(_plain, row.cells)) == list(map(_plain, header.cells))
        ):
            columns = columns_of(tuple(row.cells), text_column)  # files joined end to end repeat it
        elif len(row.cells) > len(columns):
            raise InputError(
                f"{origin}, line {row.line}: more fields than the header's {len(columns)}; "
                f"put text that holds {delimiter!r} in quotation marks"
            )
        else:
            fields = {"text": ""} | dict(zip(columns, row.cells, strict=False))
            yield ManifestRecord(f"{origin}, line {row.line}", fields)


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(' \t"#\u00a0\ufeff').lower())


def _no_text(header: Sequence[str], text_column: str | None) -> str:
    wanted = f"column {text_column}" if text_column else "text field"
    return f"there is no {wanted}; give one of {', '.join(header):.200} as --text-column"


def _refuse_unknown_header(head: list[TableRow], origin: str, kind: str | None) -> None:
    """A header has a short name in each cell, over digits or whole sentences."""
    (line, first), later = head[0], [row.cells for row in head[1:]]

    def is_plain_name(cell: str) -> bool:
        return not re.search(r"\d|\S \S+ \S|[^\w)]$", cell)

    def stands_out(index: int, name: str) -> bool:
        below = [cells[index] for cells in later if index < len(cells)]
        has_end = any(re.search(r"\d|[^\w)]$", cell) for cell in below) or " " not in name
        return is_plain_name(name) and has_end and sum(map(is_plain_name, below)) < len(below) / 2

    names = [cell for cell in first if cell]
    are_names = all(HEADING.fullmatch(cell) and is_plain_name(cell) for cell in names)
    if are_names and not kind and any(starmap(stands_out, enumerate(first))):
        raise InputError(
            f"{origin}, line {line}: is {', '.join(names)!r:.100} a header or a sentence? Give "
            "--text-column with the text's name if it is a header, or else with its number"
        )


def _headless_records(
    head: list[TableRow],
    rows: Iterator[TableRow],
    origin: str,
    delimiter: str,
    kind: str | None,
    number: int | None,
) -> Iterator[ManifestRecord]:
    triples = [row.cells for row in head if len(row.cells) == 3]
    alike = sum(
        SequenceMatcher(None, a.lower(), b.lower()).ratio() > 0.5 for _, a, b in triples[:20]
    )
    if not kind and 2 * alike > len(triples[:20]) and not any(_is_clip(own[2]) for own in triples):
        kind = "ljspeech"
    for line, cells in rows:
        where, width = f"{origin}, line {line}", len(cells)
        if number:
            fields = {"id": cells[0]} if number > 1 else {}
            yield ManifestRecord(where, fields | {"text": "".join(cells[number - 1 : number])})
            continue
        layouts: Mapping[int, tuple[str, ...]] = LJSPEECH if kind == "ljspeech" else LAYOUTS
        # A list may mix layouts. In a table that means a stray or missing delimiter.
        may_mix = delimiter == "|" or kind == "ljspeech"
        if width not in layouts or (width == 1 if may_mix else width != len(head[0].cells)):
            raise InputError(f"{where}: cannot tell what {width} field(s) mean; {ADVICE}")
        # After a comma or a semicolon, even one plain word may be the start of a sentence.
        is_id = re.fullmatch(ID_LIKE if delimiter in (",", ";") else r"\S+", cells[0])
        if width > 1 and not (is_id or _is_clip(cells[0])):
            raise InputError(
                f"{where}: is {cells[0]!r:.40} an id or text? "
                f"Give the text's number as --text-column, or {ADVICE}"
            )
        if width > 2 and not kind and cells[2] and not _is_clip(cells[2]):
            raise InputError(
                f"{where}: is field 2 or field {width} the text? Give its number as --text-column"
            )
        yield ManifestRecord(where, dict(zip(layouts[width], cells, strict=False)))


def _is_clip(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)
