"""A manifest's rows, one at a time, whichever format it has."""

import gzip
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from more_itertools import spy

from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath, reading
from audex_jax.common.text_files import check_plain, decoded_lines
from audex_jax.data import corpora
from audex_jax.data.binary_tables import parquet_rows, sheet_rows
from audex_jax.data.columns import (
    ID_LIKE,
    MAX_TITLE_ROWS,
    SAMPLED_ROWS,
    ManifestRecord,
    columns_of,
    named,
    note_other_texts,
    table_records,
)
from audex_jax.data.tables import LIST_SEPARATOR, TableRow, read_rows

FORMATS = ("lines", "csv", "tsv", "lst", "ljspeech", "jsonl", "kaldi", "parquet", "xlsx")
BY_SUFFIX = {"json": "jsonl", "ndjson": "jsonl", "xls": "xlsx", "ods": "xlsx", "xlsm": "xlsx"}
# What pasting leaves behind: code fences and terminal colours.
DEBRIS = re.compile(r"^```\w*$|\x1b\[[\d;]*m")


@dataclass(frozen=True)
class ManifestOptions:
    """What a user says of a manifest that could mean two things."""

    format: str | None = None
    text_column: str | int | None = None  # its name, or its number from 1
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(
                f"format should be one of {', '.join(FORMATS)}, not {self.format!r:.40}"
            )
        if self.column == "0":
            raise InputError("text_column is a name, or a number from 1")

    @property
    def column(self) -> str | None:
        return None if self.text_column is None else str(self.text_column)


def read_records(path: StrPath, how: ManifestOptions) -> Iterator[tuple[Path, ManifestRecord]]:
    """Each with the folder that its paths start from."""
    with reading(path):
        files = corpora.files_in(path)
    for file in files:
        with reading(file):
            yield from ((file.parent, record) for record in _file_records(file, how))


def python_rows(rows: Any) -> Iterable[Any]:
    """A data frame would give its column names, and has NaN where a value is missing."""
    if hasattr(rows, "to_dicts"):
        return rows.to_dicts()
    if hasattr(rows, "columns") and hasattr(rows, "notna"):
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"expected a manifest or a list of rows, not a {type(rows).__name__}")
    return rows


def _file_records(file: Path, how: ManifestOptions) -> Iterator[ManifestRecord]:
    origin, suffix = str(file), Path(file.name.lower().removesuffix(".gz")).suffix[1:]
    kind = how.format or BY_SUFFIX.get(suffix, suffix)
    if kind == "parquet":
        return _object_records(parquet_rows(file), origin, "row", how)
    if kind == "xlsx":
        return table_records(sheet_rows(file), origin, "\t", None, how.column)

    head, lines = spy(_lines(file, how), SAMPLED_ROWS)
    sample = [line.strip("\n") for line in head if line.strip()]
    if not how.format and sample:
        check_plain(sample[0], file)
        kind = _kind_of(sample, kind, file, how)
    if kind == "kaldi":
        return corpora.kaldi_records(file, lambda own: _lines(own, replace(how, format=kind)))
    if kind == "jsonl":
        return _object_records(_json_objects(lines, file), origin, "line", how)
    if kind == "lines":
        numbered = enumerate(lines, 1)
        return (
            ManifestRecord(f"{file}, line {n}", {"text": line})
            for n, line in numbered
            if line.strip()
        )
    is_list = kind in ("lst", "ljspeech")
    delimiter = "|" if is_list else _delimiter(sample, "," if kind == "csv" else "\t", how)
    rows = read_rows(lines, delimiter, origin)
    if not any(delimiter in line for line in sample) and not how.format:
        rows = _noting_joins(rows, file)
    return table_records(rows, origin, delimiter, how.format if is_list else None, how.column)


def _lines(file: Path, how: ManifestOptions) -> Iterator[str]:
    try:
        opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
        with opener(file, "rb") as stream:
            for number, line in enumerate(decoded_lines(stream, file, how.encoding)):
                is_for_excel = not number and re.fullmatch(r'"?sep=."?\n', line)
                yield "\n" if is_for_excel else DEBRIS.sub("", line).replace("\u00a0", " ")
    except (EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _kind_of(sample: list[str], suffix: str, file: Path, how: ManifestOptions) -> str:
    """A table or a list is often saved as `.txt`."""
    if suffix == "jsonl" or re.match(r'\s*\{\s*"', sample[0]):
        return "jsonl"
    if suffix in ("csv", "tsv", "lst"):
        return suffix
    if corpora.is_kaldi_text(file):
        return "kaldi"
    if all("\t" in line.strip() for line in sample):
        return "tsv"
    headers = (columns_of(tuple(sample[0].split(own)), how.column) for own in ",;|")
    if how.column or any("text" in own and len(set(own) - {""}) > 1 for own in headers):
        return "csv"
    if all(re.match(rf"{ID_LIKE} ?\|(?!>)", line) for line in sample):
        return "lst"
    # Ids are alike but for their digits.
    first, *others = {
        re.sub(r"\d+", "0", re.findall(r"[^\s,;]*.?", own.strip())[0]) for own in sample
    }
    opening = re.fullmatch(r"(?:[A-Za-z_]+|0[_-])[\w.-]*?0(?:\.\w+)?([ ,;])", first)
    if opening and len(sample) > 1 and not others:
        raise InputError(
            f"{file} looks like a table: are its lines ids with their texts, or sentences? "
            f"Give --format {'kaldi' if opening[1] == ' ' else 'csv'} or --format lines"
        )
    return "lines"


def _delimiter(lines: list[str], usual: str, how: ManifestOptions) -> str:
    """The one that reveals a header, or else the one that follows the first field of every line."""
    headers = [
        (len(cells), delimiter == usual, delimiter)
        for line in lines[:MAX_TITLE_ROWS]
        for delimiter in ",;\t|"
        if "text" in columns_of(cells := tuple(line.split(delimiter)), how.column)
    ]
    if headers:
        return max(headers)[2]
    if usual == "\t" and all(usual in line for line in lines):
        return usual
    for delimiter in "\t|":
        firsts = [
            (LIST_SEPARATOR if delimiter == "|" else re.compile("\t")).split(line, 1)
            for line in lines
        ]
        if all(len(own) == 2 and usual not in own[0] for own in firsts):
            return delimiter
    # The first line may be a header that we do not know.
    after_ids = (
        d
        for d in ";,"
        if all(re.match(f"{ID_LIKE}{d}\\S", line) for line in lines[1:] or lines)
        and d in "".join(lines[:1])
    )
    return next(after_ids, usual)


def _noting_joins(rows: Iterator[TableRow], file: Path) -> Iterator[TableRow]:
    """In a lone column, a quotation over several lines may be one sentence or several."""
    for row in rows:
        if joins := row.cells[0].count("\n"):
            message = (
                f"{file}, line {row.line}: one quotation joins {joins + 1} lines into one text. "
                "Give --format csv if that is meant, or --format lines to speak each line"
            )
            if ".csv" not in file.name.lower():  # where it is the standard
                raise InputError(message)
            warnings.warn(message, stacklevel=1)
        yield row


def _json_objects(lines: Iterable[str], file: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("["):
            raise InputError(f"{file}, line {number}: a JSON list; write one object on each line")
        try:
            fields = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too complex")
            raise InputError(f"{file}, line {number}: not a JSON object ({reason})") from None
        if isinstance(fields, dict) and ("supervisions" in fields or "tracks" in fields):
            with located(f"{file}, line {number}"):
                yield from ((number, own) for own in corpora.lhotse_rows(fields, file))
        elif isinstance(fields, dict):
            yield number, fields
        elif line.strip():
            raise InputError(f"{file}, line {number}: each line should be one JSON object")


def _object_records(
    objects: Iterable[tuple[int, Any]], origin: str, unit: str, how: ManifestOptions
) -> Iterator[ManifestRecord]:
    for index, (number, fields) in enumerate(objects):
        if not index:
            note_other_texts(list(fields), origin, how.column)
        with located(where := f"{origin}, {unit} {number}"):
            fields = named(fields, how.column)
        yield ManifestRecord(where, fields)
