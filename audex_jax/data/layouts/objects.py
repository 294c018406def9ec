"""The layouts whose rows name their fields: JSON, JSON Lines and Parquet."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.data.columns import standardize_fields, warn_of_other_text_columns
from audex_jax.data.formats.parquet import read_parquet_rows
from audex_jax.data.layouts.lhotse import LhotseRows
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source


def read_parquet(source: Source) -> Iterator[ManifestRecord]:
    return _make_records(read_parquet_rows(source.path), source, "row")


def read_json_lines(source: Source) -> Iterator[ManifestRecord]:
    lines = ((number, line) for number, line in enumerate(source.lines.all, 1) if line.strip())
    return _make_records(((number, _parse_line(line)) for number, line in lines), source, "line")


def read_json_list(source: Source) -> Iterator[ManifestRecord]:
    """Yield a record for each object or text in a file that is one list."""
    try:
        items = json.loads("".join(source.lines.all))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source.path} is not valid JSON: {error}") from None
    if not isinstance(items, list):
        raise InputError(f"{source.path} should hold a list of rows")
    objects = ({"text": item} if isinstance(item, str) else item for item in items)
    return _make_records(enumerate(objects, 1), source, "item")


def _parse_line(line: str) -> Any:
    """The line's value, or else its error."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too complex")
        return InputError(f"not a JSON object ({reason}); write one on each line, or one list")


def _make_records(
    objects: Iterable[tuple[int, Any]], source: Source, unit: str
) -> Iterator[ManifestRecord]:
    """Yield the records of each numbered object, or its fault. The numbers count `unit`s."""
    lhotse = LhotseRows(source)
    text_column = source.options.column
    for index, (number, fields) in enumerate(objects):
        origin = f"{source.path}, {unit} {number}"
        try:
            if isinstance(fields, InputError):
                raise fields
            if not isinstance(fields, dict):
                raise InputError(f"each {unit} should be one JSON object")
            if index == 0:
                warn_of_other_text_columns(list(fields), source.path, text_column)
            rows = lhotse.read(fields) or [standardize_fields(fields, text_column)]
            records = [ManifestRecord(origin, row) for row in rows]
        except InputError as error:
            if index == 0:  # then the fault is likely the whole file's
                raise InputError(f"{origin}: {error}") from None
            records = [ManifestRecord(origin, {}, fault=str(error))]
        yield from records
