"""Reading the rows of a Parquet file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError

PARQUET_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class EmbeddedAudio(Mapping[str, Any]):
    """A cell of Hugging Face's audio column in a Parquet file, with its `bytes` and `path`.

    It is read on demand, since a corpus does not fit in memory.
    """

    file: Path
    column: str
    row_group: int
    row: int  # within the group

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def _read(self) -> dict[str, Any]:
        modified_at = self.file.stat().st_mtime_ns
        cells = _read_column(self.file, modified_at, self.column, self.row_group)
        fields = cells[self.row].as_py() or {}
        if fields.get("path"):
            fields["path"] = self.file.parent / fields["path"]
        return fields


@lru_cache(2)
def _read_column(file: Path, modified_at: int, column: str, row_group: int) -> Any:
    """One column of one row group. `modified_at` is in the cache's key, to notice a new file."""
    from pyarrow import parquet

    return parquet.ParquetFile(file).read_row_group(row_group, [column])[column]


def read_parquet_rows(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its number from 1. Its audio stays in the file."""
    try:
        import pyarrow
    except ImportError:
        raise InputError("Parquet needs an extra: in a clone, pip install '.[parquet]'") from None
    try:
        yield from enumerate(_read_row_groups(file), 1)
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {file} as Parquet: {error}") from None


def _read_row_groups(file: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet, types

    table = parquet.ParquetFile(file)
    schema = table.schema_arrow
    audio_columns = [field.name for field in schema if types.is_struct(field.type)]
    other_columns = [name for name in schema.names if name not in audio_columns]
    for row_group in range(table.num_row_groups):
        batches = table.iter_batches(PARQUET_BATCH_SIZE, [row_group], other_columns)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for index, fields in enumerate(rows):
            for column in audio_columns:
                fields[column] = EmbeddedAudio(file, column, row_group, index)
            yield fields
