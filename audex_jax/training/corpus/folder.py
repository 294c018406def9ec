"""A prepared corpus's files: writing them a shard at a time, and reading any row."""

import hashlib
import io
import os
import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from audex_jax.common.errors import InputError
from audex_jax.common.files import (
    StrPath,
    check_format,
    reading,
    replacing,
    write_json,
    write_whole,
)
from audex_jax.common.provenance import Provenance
from audex_jax.common.text_files import read_json
from audex_jax.training.corpus.encoding import EncodedRow
from audex_jax.training.corpus.records import row_from_bytes, row_to_bytes
from audex_jax.training.corpus.sources import SourceDigests
from audex_jax.training.data import Kind
from audex_jax.training.index import ENTRY_DTYPE, RowIndex
from audex_jax.training.rows import TrainingRow

FORMAT = 1
MANIFEST = "corpus.json"
SHARDS = "shards"
MAX_OPEN_SHARDS = 64
# Each record is compressed alone, so that reading one reads no other.
WRITER_OPTIONS = "group_size:1"
READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"


@dataclass(frozen=True)
class CorpusManifest:
    """The content of `corpus.json`."""

    family: str
    codec: str  # a digest of the codec whose frames it holds
    kind: Kind
    made_by: list[dict[str, Any]]  # the `Provenance` of each model that encoded a part
    is_of_run: bool  # a run prepared it for itself, and not the user
    # The rest is known once every shard is written.
    digest: str | None = None  # of all its records
    shard_sizes: list[int] | None = None
    seconds: float | None = None

    @property
    def is_finished(self) -> bool:
        return self.digest is not None

    @classmethod
    def read(cls, folder: Path) -> "CorpusManifest | None":
        file = folder / MANIFEST
        if not file.is_file():
            return None
        content = read_json(file)
        check_format(content, FORMAT, file, "a prepared corpus")
        return _from_json(cls, content, file)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})


@dataclass(frozen=True)
class ShardSummary:
    """The file beside a shard's records. It is written last, so it marks the shard as whole."""

    stamp: str  # this and the next are the `SourceDigests` of the rows that it was made from
    content: str
    aligner: str | None  # of a family that needs the times of words
    max_context: int | None  # which may be why a row is bad
    bad_rows: list[str]
    digest: str  # of its records
    seconds: float
    entries: list[Any]  # an `IndexEntry` for each record

    @classmethod
    def read(cls, folder: Path, number: int) -> "ShardSummary | None":
        file = _shard_file(folder, number, ".json")
        if not file.is_file() or not _shard_file(folder, number).is_file():
            return None
        return _from_json(cls, read_json(file), file)

    def is_made_from(self, source: SourceDigests, maker: Provenance) -> bool:
        """Whether `maker` would encode `source` to this shard again, but for rounding."""
        if self.aligner != maker.versions.get("aligner"):
            return False
        if self.bad_rows and self.max_context != maker.max_context:
            return False
        return self.stamp == source.stamp or self.content == source.content


def write_shard(
    folder: Path,
    number: int,
    rows: Sequence[EncodedRow],
    *,
    source: SourceDigests,
    bad_rows: list[str],
    maker: Provenance,
) -> None:
    """Write a shard's records and then its summary, each whole or not at all."""
    from array_record.python.array_record_module import ArrayRecordWriter

    summary_file = _shard_file(folder, number, ".json")
    summary_file.unlink(missing_ok=True)
    digest = hashlib.sha256()
    with replacing(_shard_file(folder, number)) as partial:
        try:
            writer = ArrayRecordWriter(str(partial), WRITER_OPTIONS)
            for encoded in rows:
                record = row_to_bytes(encoded.row)
                digest.update(record)
                writer.write(record)
            writer.close()
        except RuntimeError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from None
    summary = ShardSummary(
        stamp=source.stamp,
        content=source.content,
        aligner=maker.versions.get("aligner"),
        max_context=maker.max_context,
        bad_rows=bad_rows,
        digest=digest.hexdigest()[:16],
        seconds=sum(encoded.seconds for encoded in rows),
        entries=[encoded.entry for encoded in rows],
    )
    write_json(summary_file, vars(summary))


def finish(folder: Path, manifest: CorpusManifest, num_shards: int) -> None:
    """Write the index of all the shards, and then the manifest that marks the corpus as whole."""
    digest = hashlib.sha256()
    entries = []
    seconds = 0.0
    for number in range(num_shards):
        summary = ShardSummary.read(folder, number)
        if summary is None:
            raise InputError(f"{folder} lacks shard {number}; do all the hosts share that folder?")
        digest.update(summary.digest.encode())
        entries.append(np.array([tuple(entry) for entry in summary.entries], ENTRY_DTYPE))
        seconds += summary.seconds
    for file in (folder / SHARDS).iterdir():  # an earlier attempt may have had more rows
        if file.stem.isdecimal() and int(file.stem) >= num_shards:
            file.unlink()

    for name, array in vars(RowIndex.of(np.concatenate(entries))).items():
        buffer = io.BytesIO()
        np.save(buffer, array)
        write_whole(folder / f"{name}.npy", buffer.getvalue())
    sizes = [len(shard) for shard in entries]
    finished = replace(manifest, digest=digest.hexdigest()[:16], shard_sizes=sizes, seconds=seconds)
    finished.write(folder)


class Corpus:
    """A prepared corpus, which `finetune` and `posttrain` take as their data, as they do its path.

    Opening one reads no row, and maps its index rather than reading it.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).expanduser()
        manifest = CorpusManifest.read(self.folder)
        if manifest is None or manifest.digest is None or manifest.shard_sizes is None:
            raise InputError(f"{folder} is not a finished corpus; run prepare again to finish it")
        self.manifest = manifest
        self.digest = manifest.digest
        self.seconds = manifest.seconds or 0.0
        self._shard_starts = list(accumulate(manifest.shard_sizes, initial=0))
        self._check_has_shards(len(manifest.shard_sizes))
        arrays = {field.name: self._map_array(field.name) for field in fields(RowIndex)}
        self.index = RowIndex(**arrays)
        self._readers: LRUCache[int, Any] = LRUCache(MAX_OPEN_SHARDS)
        self._lock = threading.Lock()

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        hours = self.seconds / 3600
        return f"Corpus({str(self.folder)!r}, {len(self):,} rows, {hours:,.2f} hours)"

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def __getitem__(self, number: int) -> TrainingRow:
        if not 0 <= number < len(self):
            raise IndexError(number)
        shard = bisect_right(self._shard_starts, number) - 1
        record = self._read_record(shard, int(number) - self._shard_starts[shard])
        return row_from_bytes(record, place=f"{self.folder}, row {number}")

    def _read_record(self, shard: int, position: int) -> bytes:
        from array_record.python.array_record_module import ArrayRecordReader

        file = _shard_file(self.folder, shard)
        with self._lock:
            try:
                if shard not in self._readers:
                    self._readers[shard] = ArrayRecordReader(str(file), READER_OPTIONS)
                return self._readers[shard].read([position])[0]
            except (RuntimeError, IndexError) as error:
                raise InputError(
                    f"{file} is damaged ({error}); delete it, and run prepare again"
                ) from None

    def _map_array(self, name: str) -> np.ndarray:
        file = self.folder / f"{name}.npy"
        with reading(file):
            return np.load(file, mmap_mode="r")

    def _check_has_shards(self, count: int) -> None:
        with reading(self.folder / SHARDS):
            names = {file.name for file in (self.folder / SHARDS).iterdir()}
        for number in range(count):
            file = _shard_file(self.folder, number)
            if file.name not in names:
                raise InputError(f"{file} is missing; run prepare again")


def is_corpus(data: Any) -> bool:
    """Whether `data` is the path of a prepared corpus, finished or not."""
    return isinstance(data, str | os.PathLike) and (Path(data).expanduser() / MANIFEST).is_file()


def _shard_file(folder: Path, number: int, suffix: str = ".array_record") -> Path:
    return folder / SHARDS / f"{number:06}{suffix}"


def _from_json(record_type: Any, content: Any, file: Path) -> Any:
    try:
        return record_type(**{field.name: content[field.name] for field in fields(record_type)})
    except (KeyError, TypeError):
        raise InputError(f"{file} is damaged; delete it, and run prepare again") from None
