"""Encoding a corpus into a folder, resumably and across hosts."""

import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from more_itertools import chunked
from tqdm import tqdm

from audex_jax.api.tts import TTS
from audex_jax.audio.clips import is_audio
from audex_jax.common import hosts
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import (
    StrPath,
    check_holds_no_other_files,
    check_outside,
    locked_folder,
    remove_partial_files,
    writing,
)
from audex_jax.data.records import ManifestOptions
from audex_jax.training.bad_rows import REPORT_FILE, noting_fault, report_bad_rows
from audex_jax.training.corpus.checks import CheckedRow, check_row
from audex_jax.training.corpus.encoding import encode_rows
from audex_jax.training.corpus.folder import (
    SHARDS,
    Corpus,
    CorpusManifest,
    ShardSummary,
    finish,
    is_corpus,
    write_shard,
)
from audex_jax.training.corpus.sources import SourceDigests
from audex_jax.training.data import Data, RowSource, UnparsedRow
from audex_jax.training.rows import TrainingRow

# The rows that are in memory at once, and the most work that a killed job loses.
SHARD_ROWS = 256
READING_THREADS = 8


def prepare(
    tts: TTS,
    data: Data,
    out: StrPath,
    *,
    prompts: bool = False,
    skip_bad: bool = False,
    progress: bool = True,
    format: str | None = None,
    text_column: str | int | None = None,
    encoding: str | None = None,
) -> Corpus:
    """Encode a corpus once, into a folder that `finetune` and `posttrain` take as their data.

    Args:
        tts: A model with the codec that is to be trained for.
        data: A manifest or a list of rows, as for `finetune`, or pairs of takes as for DPO.
        out: The corpus's folder. Unfinished work in it is resumed.
        prompts: The rows need only a text, since they are for `posttrain`.
        skip_bad: Leave out the rows that cannot be learnt, rather than raise.
        progress: Whether to show progress bars.
        format: Of a manifest that could mean two things, such as `ljspeech` or `lines`.
        text_column: The name of the column that holds the text, or its number from 1.
        encoding: Of a manifest that is not Unicode, such as `cp1250`.
    """
    hosts.check_joined()
    if is_corpus(data):
        raise InputError(f"{data} is prepared already; give it to finetune or posttrain")
    manifest_options = ManifestOptions(format=format, text_column=text_column, encoding=encoding)
    source = RowSource(
        data, manifest_options, "prompts" if prompts else "speech", may_be_pairs=True
    )
    folder = check_outside(out, tts.folder)
    return Preparation(tts, source, folder, skip_bad=skip_bad, progress=progress).run()


def digest_codec(tts: TTS) -> str:
    """A digest of the signs of the codec's weights, which rounding them does not change."""
    leaves = jax.tree.leaves(tts.params["codec"])
    return content_digest([np.packbits(np.signbit(np.asarray(leaf))) for leaf in leaves])[:16]


def check_suits(manifest: CorpusManifest, folder: Path, tts: TTS) -> None:
    """Refuse a corpus whose frames would mean something else to this model."""
    if (manifest.family, manifest.codec) != (tts.family, digest_codec(tts)):
        maker = manifest.made_by[0]["name"]
        raise InputError(f"{folder} was prepared with {maker}, and {tts.name} has another codec")


class _Shard(NamedTuple):
    """Consecutive rows of the data, parsed."""

    number: int
    rows: list[TrainingRow]
    bad_rows: list[str]  # those that could not be parsed
    source: SourceDigests


class Preparation:
    """Turns `source` into a corpus in `folder`. Each host takes every nth shard.

    It reads the data twice. The first time it only checks them, so that bad rows are reported
    before hours of encoding.

    A run that prepares its own data gives `kept_digests`, which name the corpora that it uses. It
    may then overwrite any other that a run left in the folder, but never one of the user's.
    """

    def __init__(
        self,
        tts: TTS,
        source: RowSource,
        folder: Path,
        *,
        skip_bad: bool,
        progress: bool,
        kept_digests: Collection[str | None] | None = None,
    ) -> None:
        self._tts = tts
        self._source = source
        self._folder = folder
        self._skip_bad = skip_bad
        self._progress = progress and hosts.is_leader()
        self._kept_digests = kept_digests
        self._maker = tts.provenance()
        self._has_checked_encoder = False
        self._num_rows = 0  # known after the first reading

    @property
    def _num_shards(self) -> int:
        return math.ceil(self._num_rows / SHARD_ROWS)

    def run(self) -> Corpus:
        """Encode the shards that the folder lacks, and open the corpus."""
        with hosts.watching():
            with hosts.together():
                stored = self._read_manifest()
                pending, bad_rows = self._survey(stored)
            has_all_shards = not hosts.gathered(bool(pending)).any()
            is_finished = has_all_shards and self._is_finished_at_this_size(stored)
            if is_finished or not self._skip_bad:
                self._report(bad_rows)
            if not is_finished:
                self._write(stored, pending)
        return Corpus(self._folder)

    def _read_manifest(self) -> CorpusManifest | None:
        """The manifest in the folder, which must be empty or hold a corpus for this model."""
        stored = CorpusManifest.read(self._folder)
        if stored is None:
            check_holds_no_other_files(self._folder, ours=[REPORT_FILE, SHARDS])
        else:
            check_suits(stored, self._folder, self._tts)
        return stored

    def _survey(self, stored: CorpusManifest | None) -> tuple[set[int], list[str]]:
        """This host's shards that are still to be encoded, and the bad rows known so far."""
        is_protected = self._is_protected(stored)
        pending = set()
        bad_rows = []
        for shard in self._read_shards("checking"):
            summary = ShardSummary.read(self._folder, shard.number) if stored else None
            if summary and summary.is_made_from(shard.source, self._maker):
                bad_rows += summary.bad_rows
                continue
            if summary and is_protected:
                raise self._other_data_error()
            pending.add(shard.number)
            rows = shard.rows
            if not self._skip_bad:
                checked_rows, faults = self._check_rows(shard)
                bad_rows += faults
                rows = [checked.row for checked in checked_rows]
            self._check_encoder(rows)
        if is_protected and not self._is_finished_at_this_size(stored):
            raise self._other_data_error()
        return pending, bad_rows

    def _is_protected(self, stored: CorpusManifest | None) -> bool:
        """Whether the folder has a corpus that other data must not replace."""
        if stored is None or not stored.is_finished:
            return False
        if self._kept_digests is None or not stored.is_of_run:
            return True
        return stored.digest in self._kept_digests

    def _is_finished_at_this_size(self, stored: CorpusManifest | None) -> bool:
        return stored is not None and len(stored.shard_sizes or ()) == self._num_shards

    def _other_data_error(self) -> InputError:
        return InputError(
            f"{self._folder} was prepared from other rows or clips, or with another aligner "
            "(different data); choose another folder, or train on that one as it is"
        )

    def _write(self, stored: CorpusManifest | None, pending: set[int]) -> None:
        manifest = self._unfinished_manifest(stored)
        with ExitStack() as lock:
            with hosts.together():
                if hosts.is_leader():
                    lock.enter_context(locked_folder(self._folder, "preparation"))
                    remove_partial_files(self._folder)
                    manifest.write(self._folder)
                    with writing(self._folder):
                        (self._folder / SHARDS).mkdir(exist_ok=True)
            with hosts.together():
                bad_rows = self._encode(pending)
            self._report(bad_rows)
            with hosts.together():
                if hosts.is_leader():
                    finish(self._folder, manifest, self._num_shards)

    def _unfinished_manifest(self, stored: CorpusManifest | None) -> CorpusManifest:
        """A manifest that adds this model to the makers of the corpus."""
        maker = asdict(self._maker)
        makers = stored.made_by if stored else []
        return CorpusManifest(
            family=self._tts.family,
            codec=digest_codec(self._tts),
            kind=self._source.kind,
            made_by=makers if maker in makers else [*makers, maker],
            is_of_run=self._kept_digests is not None and (stored is None or stored.is_of_run),
        )

    def _encode(self, pending: set[int]) -> list[str]:
        """Write the `pending` shards, and return the bad rows of all of this host's shards."""
        for shard in self._read_shards("encoding", only=pending):
            checked_rows, bad_rows = self._check_rows(shard)
            encoded_rows = encode_rows(self._tts, checked_rows, bad_rows)
            write_shard(
                self._folder,
                shard.number,
                encoded_rows,
                source=shard.source,
                bad_rows=bad_rows,
                maker=self._maker,
            )
        numbers = range(jax.process_index(), self._num_shards, jax.process_count())
        summaries = (ShardSummary.read(self._folder, number) for number in numbers)
        return [line for summary in summaries if summary for line in summary.bad_rows]

    def _report(self, bad_rows: list[str]) -> None:
        all_bad_rows = hosts.gathered_texts(bad_rows)
        report_bad_rows(all_bad_rows, self._num_rows, self._folder, self._skip_bad)

    def _read_shards(self, stage: str, only: set[int] | None = None) -> Iterator[_Shard]:
        """Yield this host's shards, or those of them in `only`, and count the rows."""
        total = self._num_rows or None
        num_rows = 0
        with tqdm(desc=stage, total=total, unit="row", disable=not self._progress, delay=1) as bar:
            for number, unparsed_rows in enumerate(chunked(self._source, SHARD_ROWS)):
                is_ours = number % jax.process_count() == jax.process_index()
                if is_ours and (only is None or number in only):
                    yield _parse_shard(number, unparsed_rows)
                num_rows += len(unparsed_rows)
                bar.update(len(unparsed_rows))
        if self._num_rows not in (0, num_rows):
            raise InputError("the data changed while they were being prepared; run it again")
        self._num_rows = num_rows

    def _check_encoder(self, rows: Sequence[TrainingRow]) -> None:
        """Raise at the first clip if the model cannot encode, which is no fault of one row."""
        if self._has_checked_encoder:
            return
        for row in rows:
            if any(map(is_audio, row.takes)):
                with located(row.origin):
                    self._tts.check_encoder()
                self._has_checked_encoder = True
                return

    def _check_rows(self, shard: _Shard) -> tuple[list[CheckedRow], list[str]]:
        """A shard's good rows with their clips read, and its bad ones."""

        def check(row: TrainingRow) -> CheckedRow | str:
            faults: list[str] = []
            with noting_fault(row.origin, faults):
                return check_row(self._tts, row)
            return faults[0]

        with ThreadPoolExecutor(READING_THREADS) as pool:
            outcomes = list(pool.map(check, shard.rows))
        good_rows = [outcome for outcome in outcomes if isinstance(outcome, CheckedRow)]
        bad_rows = [outcome for outcome in outcomes if isinstance(outcome, str)]
        return good_rows, shard.bad_rows + bad_rows


def _parse_shard(number: int, unparsed_rows: Sequence[UnparsedRow]) -> _Shard:
    rows = []
    bad_rows: list[str] = []
    for unparsed in unparsed_rows:
        with noting_fault(unparsed.origin, bad_rows):
            rows.append(unparsed.parse())
    source = SourceDigests([len(bad_rows), *(row.content for row in rows)])
    return _Shard(number, rows, bad_rows, source)
