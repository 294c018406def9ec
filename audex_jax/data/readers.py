"""Reading a manifest's rows one at a time, whichever format it has."""

import gzip
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from more_itertools import spy

from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath, reading
from audex_jax.common.text_files import check_plain, decoded_lines
from audex_jax.data import corpora
from audex_jax.data.binary_tables import read_parquet_rows, read_sheet_rows
from audex_jax.data.columns import standardize_fields, warn_of_other_text_columns
from audex_jax.data.detection import SAMPLED_ROWS, detect_delimiter, detect_format
from audex_jax.data.records import ManifestOptions, ManifestRecord
from audex_jax.data.table_records import read_table_records
from audex_jax.data.tables import TableRow, split_into_rows

NumberedObject = tuple[int, dict[str, Any] | InputError]

# Any other suffix is the name of its format, or says nothing.
FORMAT_BY_SUFFIX = {
    "json": "jsonl",
    "ndjson": "jsonl",
    "xls": "xlsx",
    "ods": "xlsx",
    "xlsm": "xlsx",
}
# What pasting leaves behind: code fences and terminal colours.
PASTING_DEBRIS = re.compile(r"^```\w*$|\x1b\[[\d;]*m")
# A first line such as `sep=;` tells Excel the delimiter.
EXCEL_HINT = re.compile(r'"?sep=."?\n')


def read_records(
    path: StrPath, options: ManifestOptions, *, keeps_faults: bool = False
) -> Iterator[ManifestRecord]:
    """Yield the records of a manifest, or of the manifests in a corpus's folder.

    A malformed row raises an `InputError`, or with `keeps_faults` is a record that has a `fault`.
    """
    with reading(path):
        files = corpora.find_manifests(path)
    for file in files:
        with reading(file):
            for record in _read_file(file, options):
                if record.fault and not keeps_faults:
                    raise InputError(f"{record.origin}: {record.fault}")
                yield record._replace(folder=file.parent)


def iterate_python_rows(rows: Any) -> Iterable[Any]:
    """The rows of a list, a dataset, or a data frame of Polars or pandas."""
    # Iterating a data frame would give its columns, and pandas has NaN where a value is missing.
    if hasattr(rows, "to_dicts"):
        return rows.to_dicts()
    if hasattr(rows, "columns") and hasattr(rows, "notna"):
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"expected a manifest or a list of rows, not a {type(rows).__name__}")
    return rows


def _read_file(file: Path, options: ManifestOptions) -> Iterator[ManifestRecord]:
    uncompressed_name = file.name.lower().removesuffix(".gz")
    suffix = Path(uncompressed_name).suffix.removeprefix(".")
    format = options.format or FORMAT_BY_SUFFIX.get(suffix, suffix)
    if format == "parquet":
        return _records_from_objects(read_parquet_rows(file), file, "row", options.column)
    if format == "xlsx":
        return read_table_records(
            read_sheet_rows(file), file, delimiter="\t", text_column=options.column
        )
    return _read_text_file(file, format, options)


def _read_text_file(file: Path, format: str, options: ManifestOptions) -> Iterator[ManifestRecord]:
    """Read `file` as `format`. If only its suffix said so, the content may overrule that."""
    first_lines, lines = spy(_read_lines(file, options.encoding), SAMPLED_ROWS)
    sample = [line.strip("\n") for line in first_lines if line.strip()]
    if sample and not options.format:
        check_plain(sample[0], file)
        format = detect_format(sample, file, suffix_format=format, text_column=options.column)

    if format == "kaldi":
        return corpora.read_kaldi_records(file, partial(_read_lines, encoding=options.encoding))
    if format == "jsonl":
        objects = _parse_json_lines(lines, file)
        return _records_from_objects(objects, file, "line", options.column)
    if format == "lines":
        return _records_from_lines(lines, file)

    if format in ("lst", "ljspeech"):
        delimiter = "|"
        declared_layout = options.format
    else:
        usual = "," if format == "csv" else "\t"
        delimiter = detect_delimiter(sample, usual, options.column)
        declared_layout = None
    rows = split_into_rows(lines, delimiter, file)
    has_one_column = not any(delimiter in line for line in sample)
    if has_one_column and not options.format:
        rows = _check_multiline_quotes(rows, file)
    return read_table_records(
        rows, file, delimiter=delimiter, text_column=options.column, layout=declared_layout
    )


def _read_lines(file: Path, encoding: str | None) -> Iterator[str]:
    """Yield a text file's lines, decompressed, decoded and cleaned."""
    open_file: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with open_file(file, "rb") as stream:
            for index, line in enumerate(decoded_lines(stream, file, encoding)):
                if index == 0 and EXCEL_HINT.fullmatch(line):
                    yield "\n"  # so that the other lines keep their numbers
                else:
                    yield PASTING_DEBRIS.sub("", line).replace("\u00a0", " ")
    except (EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _check_multiline_quotes(rows: Iterator[TableRow], file: Path) -> Iterator[TableRow]:
    """Yield the rows of a lone column, and object to a quotation over several lines.

    It may be one sentence or several. That is an error, or in a CSV file, where such quoting is
    the standard, a warning.
    """
    for row in rows:
        num_lines = row.cells[0].count("\n") + 1
        if num_lines > 1:
            message = (
                f"{file}, line {row.line}: one quotation joins {num_lines} lines into one text. "
                "Give --format csv if that is meant, or --format lines to speak each line"
            )
            if ".csv" not in file.name.lower():
                raise InputError(message)
            warnings.warn(message, stacklevel=1)
        yield row


def _parse_json_lines(lines: Iterable[str], file: Path) -> Iterator[NumberedObject]:
    """Yield each object, or its error, with its line's number. Lhotse's cuts may give several."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = _parse_json_object(line)
        except InputError as error:
            yield number, error
            continue
        with located(f"{file}, line {number}"):
            if corpora.is_lhotse_cut(fields):
                rows = corpora.read_lhotse_cut(fields, file)
            else:
                rows = [fields]
        for row in rows:
            yield number, row


def _parse_json_object(line: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise InputError("a JSON list; write one object on each line")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too complex")
        raise InputError(f"not a JSON object ({reason})") from None
    if not isinstance(fields, dict):
        raise InputError("each line should be one JSON object")
    return fields


def _records_from_lines(lines: Iterable[str], file: Path) -> Iterator[ManifestRecord]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield ManifestRecord(f"{file}, line {number}", {"text": line})


def _records_from_objects(
    objects: Iterable[NumberedObject], file: Path, unit: str, text_column: str | None
) -> Iterator[ManifestRecord]:
    """Yield a record for each numbered object. The numbers count `unit`s: lines or rows."""
    for index, (number, fields) in enumerate(objects):
        origin = f"{file}, {unit} {number}"
        try:
            if isinstance(fields, InputError):
                raise fields
            if index == 0:
                warn_of_other_text_columns(list(fields), file, text_column)
            record = ManifestRecord(origin, standardize_fields(fields, text_column))
        except InputError as error:
            if index == 0:  # then the fault is likely the whole file's
                raise InputError(f"{origin}: {error}") from None
            record = ManifestRecord(origin, {}, fault=str(error))
        yield record
