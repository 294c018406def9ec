"""Opening a run's data: a prepared corpus as it is, and anything else by preparing it."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.data.records import ManifestOptions
from audex_jax.options.bounds import Number, Switch
from audex_jax.training.bad_rows import noting_fault, report_bad_rows
from audex_jax.training.corpus.folder import Corpus, is_corpus
from audex_jax.training.corpus.preparation import Preparation, check_suits
from audex_jax.training.corpus.sources import SourceDigests
from audex_jax.training.data import Data, Kind, RowSource
from audex_jax.training.index import RowIndex, index_entry
from audex_jax.training.rows import TrainingRow
from audex_jax.training.splits import Rows, Splits, split_as_given, split_by_share, split_by_texts

Validation = Data | float | Literal["auto"] | None  # other data, or the share of rows to hold out

# Where in a run's folder its data are prepared.
TRAIN_FOLDER = "corpus"
VALIDATION_FOLDER = "validation_corpus"
DATA_FOLDERS = (TRAIN_FOLDER, VALIDATION_FOLDER)


class Prompts:
    """Texts to speak, in memory. They keep their reference clips, which a reward may need."""

    def __init__(self, rows: list[TrainingRow]) -> None:
        self._rows = rows
        self.digest = SourceDigests([row.content for row in rows]).content

    @cached_property
    def index(self) -> RowIndex:
        return RowIndex.of([index_entry(row, len(row.text)) for row in self._rows])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> TrainingRow:
        return self._rows[number]


class RunData:
    """The data that a run was given. Making this reads only their first rows."""

    def __init__(
        self,
        data: Data,
        validation: Validation,
        options: ManifestOptions,
        *,
        prompts: bool,
        skip_bad: bool,
    ) -> None:
        self._skip_bad = Switch().check("skip_bad", skip_bad)
        self.train = _open(data, options, prompts)
        self.kind = _kind_of(self.train)
        self.validation: Corpus | RowSource | None = None
        self.share: float | None = None  # of the rows to hold out, or None for the default
        if isinstance(validation, int | float | None):
            self.share = Number(float, 0, 0.5).check("validation", validation or 0)
        elif not (isinstance(validation, str) and validation == "auto"):
            self.validation = _open(validation, options, prompts)
            if (_kind_of(self.validation) == "pairs") != (self.kind == "pairs"):
                raise InputError("give preferred and rejected in both sets of data or in neither")

    @property
    def corpus_digests(self) -> list[str]:
        """Of those data that are prepared already."""
        return [data.digest for data in (self.train, self.validation) if isinstance(data, Corpus)]

    def check_has_speech(self) -> None:
        """Refuse data that are for `posttrain`."""
        for data in (self.train, self.validation):
            if data is not None and _kind_of(data) != "speech":
                raise InputError(f"these data are {_kind_of(data)}, which are for posttrain")

    def split(
        self, loader: "RowLoader", seed: int, held_out_texts: Collection[int] | None
    ) -> Splits:
        """Prepare whatever needs it, and split the rows. `held_out_texts` overrule the share."""
        rows = loader.load(self.train, TRAIN_FOLDER, self._skip_bad)
        if self.validation is not None:
            validation_rows = loader.load(self.validation, VALIDATION_FOLDER, self._skip_bad)
            return split_as_given(rows, validation_rows)
        if held_out_texts is not None:
            return split_by_texts(rows, held_out_texts)
        return split_by_share(rows, self.share, seed)


@dataclass(frozen=True)
class RowLoader:
    """Makes data readable in any order, for the run in `folder`."""

    tts: TTS
    folder: Path
    progress: bool
    used_digests: Collection[str | None]  # of the data that the run has begun with, or was given
    check_prompt: Callable[[TrainingRow], None] | None  # raises if a row cannot be spoken

    def load(self, data: Corpus | RowSource, subfolder: str, skip_bad: bool) -> Rows:
        if isinstance(data, Corpus):
            check_suits(data.manifest, data.folder, self.tts)
            return data
        folder = self.folder / subfolder
        if data.kind == "prompts":
            return self._read_prompts(data, folder, skip_bad)
        preparation = Preparation(
            self.tts,
            data,
            folder,
            skip_bad=skip_bad,
            progress=self.progress,
            kept_digests=self.used_digests,
        )
        return preparation.run()

    def _read_prompts(self, source: RowSource, folder: Path, skip_bad: bool) -> Prompts:
        rows = []
        bad_rows: list[str] = []
        for unparsed in source:
            with noting_fault(unparsed.origin, bad_rows):
                rows.append(unparsed.parse())
        num_rows = len(rows) + len(bad_rows)
        prompts = Prompts(rows)

        # Checking a prompt encodes its voice, so those that the run has begun with are let be.
        if self.check_prompt and prompts.digest not in self.used_digests:
            good_rows = []
            for row in rows:
                with noting_fault(row.origin, bad_rows):
                    self.check_prompt(row)
                    good_rows.append(row)
            if len(good_rows) < len(rows):
                prompts = Prompts(good_rows)
        report_bad_rows(bad_rows, num_rows, folder, skip_bad)
        return prompts


def _open(data: Data, options: ManifestOptions, prompts: bool) -> Corpus | RowSource:
    if isinstance(data, str | os.PathLike) and is_corpus(data):
        return Corpus(data)
    return RowSource(data, options, "prompts" if prompts else "speech", may_be_pairs=prompts)


def _kind_of(data: Corpus | RowSource) -> Kind:
    return data.manifest.kind if isinstance(data, Corpus) else data.kind
