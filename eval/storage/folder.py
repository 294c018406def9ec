"""A results folder: what it is for, and where it keeps each cell and sentence."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from audex_jax.common import files
from audex_jax.common.errors import InputError
from audex_jax.common.provenance import Provenance
from audex_jax.common.text_files import read_json
from eval.names import file_stem, folder_name
from eval.sets import SentenceIdentity, SentenceSet
from eval.storage.migrations import migrate_layout
from eval.storage.reuse import StoredWork

LAYOUT_FORMAT = 3
LAYOUT_FILE, SENTENCES_FILE = "run.json", "sentences.lst"
CELLS_FILE, UTTERANCES_FILE = "cells.csv", "utterances.csv"


def check_may_write(folder: Path, manifest: Any = None) -> None:
    """Refuse a folder in which an evaluation could overwrite the user's files."""
    if not (folder / LAYOUT_FILE).exists():
        files.check_holds_no_other_files(folder)
    written = [(folder / name).resolve() for name in (SENTENCES_FILE, CELLS_FILE, UTTERANCES_FILE)]
    if isinstance(manifest, str | Path) and Path(manifest).expanduser().resolve() in written:
        raise InputError(f"the results would overwrite {manifest}; copy it out of {folder}")


@contextmanager
def opened(folder: Path, reuse: bool) -> Iterator[StoredWork]:
    """Lock the folder, and read its journal."""
    with files.locked_folder(folder, "evaluation"):
        files.remove_partial_files(folder)
        yield StoredWork(folder, reuse)


class RunFile:
    """The content of `run.json`. A name, once given, never means anything else."""

    def __init__(
        self,
        store: StoredWork,
        model: dict[str, Any],
        fingerprints: list[str],
        sentences: SentenceSet,
    ) -> None:
        """Start or go on in the store's folder, which must not hold another model's work."""
        self._store, self._file = store, store.folder / LAYOUT_FILE
        self._header = {"model": model, "language": sentences.language}
        self._cells: dict[str, list[str]] = {}  # from a cell's key to its folders, the latest last
        self._stems: dict[str, str] = {}  # by a row's key
        if self._file.exists():
            self._read(sentences, fingerprints)
        else:
            self.save()  # before any other file, which would make the folder look foreign
        self._taken_folders = {name.casefold() for names in self._cells.values() for name in names}
        self._provenance_in: dict[str, list[str | None]] = defaultdict(list)  # by folder
        for path, clip in store.clips.items():
            self._provenance_in[PurePosixPath(path).parts[1]].append(clip.provenance)
        self.stems = self._stems_of(sentences.rows)

    def folder_for(self, key: str, label: str, provenance: Provenance) -> str:
        """The folder of a cell's clips. It is a new one if the stored ones cannot be used."""
        names, current = self._cells.setdefault(key, []), self._store.begin(provenance)
        candidates = [] if provenance.unknowns else names[::-1]
        fresh = [
            name for name in candidates if self._store.are_fresh(self._provenance_in[name], current)
        ]
        usable = fresh + candidates if self._store.reuse else fresh
        if usable:
            return max(usable, key=lambda name: len(self._provenance_in[name]))
        if candidates:
            self._store.explain_redoing(self._provenance_in[candidates[0]], current)
        names.append(folder_name(label, self._taken_folders))
        self._taken_folders.add(names[-1].casefold())
        return names[-1]

    def copy_renamed(self, paths: Iterable[str]) -> None:
        """Fill paths from clips of the same sentence under another id, as when lines have moved."""
        groups, twins = defaultdict[str, list[str]](list), {}
        for key, stem in self._stems.items():
            twins[stem] = groups[key.partition("-")[0]]
            twins[stem].append(stem)
        store = self._store
        for path in map(PurePosixPath, paths):
            if str(path) not in store.clips:
                others = (str(path.with_name(f"{stem}.wav")) for stem in twins[path.stem])
                if twin := next(filter(store.has_clip, others), None):
                    wav = files.read_bytes(store.folder / twin)
                    store.put_clip(str(path), wav, store.clips[twin])

    def save(self) -> None:
        tables = {"cells": self._cells, "sentences": self._stems}
        files.write_json(self._file, {"format": LAYOUT_FORMAT, **self._header, **tables})

    def write_sentence_list(self, sentences: SentenceSet) -> None:
        """Write the list that seed-tts-eval's scorer takes, with the ids that name the WAVs."""
        lines = []
        for stem, sentence in zip(self.stems, sentences.sentences, strict=True):
            fields = [stem, sentence.text]
            if isinstance(sentence.ref_audio, Path):
                fields[1:1] = [sentence.ref_text or "", str(sentence.ref_audio.resolve())]
            lines.append("|".join(re.sub(r"[|\r\n]+", " ", field) for field in fields) + "\n")
        files.write_whole(self._store.folder / SENTENCES_FILE, "".join(lines))

    def _read(self, sentences: SentenceSet, fingerprints: list[str]) -> None:
        stored = read_json(self._file)
        files.check_format(stored, LAYOUT_FORMAT, self._file, "an evaluation's")
        try:
            stored = migrate_layout(stored, sentences.rows, fingerprints)
            stored["model"] = {name: stored["model"].get(name) for name in self._header["model"]}
            self._cells, self._stems = dict(stored["cells"]), dict(stored["sentences"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self._file} is damaged: {error!r}") from None
        files.check_resumable(self._file.parent, stored, self._header, "results")

    def _stems_of(self, rows: list[SentenceIdentity]) -> list[str]:
        taken = {stem.casefold() for stem in self._stems.values()}
        keys = [row.key for row in rows]
        for key, row in zip(keys, rows, strict=True):
            if key not in self._stems:
                self._stems[key] = file_stem(row.id, taken)
                taken.add(self._stems[key].casefold())
        return [self._stems[key] for key in keys]
