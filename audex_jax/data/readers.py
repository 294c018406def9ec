"""Reading a manifest's rows one at a time, whichever layout it has."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, reading
from audex_jax.data.folders import find_sources
from audex_jax.data.layouts import choose_layout
from audex_jax.data.layouts.speech import check_speech
from audex_jax.data.records import ManifestOptions, ManifestRecord
from audex_jax.data.source import Source


def read_records(
    path: StrPath, options: ManifestOptions, *, keeps_faults: bool = False
) -> Iterator[ManifestRecord]:
    """Yield the records of a manifest, of a corpus's folder or split, or of a pattern's files.

    A malformed row raises an `InputError`, or with `keeps_faults` is a record that has a `fault`.
    """
    with reading(path):
        files = find_sources(path)
    for file in files:
        yield from read_source(Source(file, options), keeps_faults=keeps_faults)


def read_source(source: Source, *, keeps_faults: bool = False) -> Iterator[ManifestRecord]:
    """Yield the records of one file or folder, as `read_records` does."""
    with reading(source.path):
        folder = source.path if source.path.is_dir() else source.path.parent
        layout = choose_layout(source)
        records = layout.read(source)
        options = source.options
        # A column's number says where the text is, but not that the file has no other structure.
        if (layout.has_bare_texts or options.column_number) and options.format != "lines":
            is_named = options.format == layout.name or options.column is not None
            records = check_speech(records, layout.name, is_named=is_named)
        for record in records:
            if record.fault and not keeps_faults:
                raise InputError(f"{record.origin}: {record.fault}")
            yield record._replace(folder=folder, layout=layout.name)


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
