"""A results folder: what it is for, and where it keeps each cell and sentence."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from audex_jax.common import files
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.provenance import Provenance
from audex_jax.common.text_files import read_json
from eval.names import file_stem, folder_name
from eval.sets import SentenceIdentity, SentenceSet
from eval.storage.migrations import migrate_run_file
from eval.storage.reuse import StoredWork

RUN_FORMAT = 3
RUN_FILE = "run.json"
SENTENCES_FILE = "sentences.lst"
CELLS_FILE = "cells.csv"
UTTERANCES_FILE = "utterances.csv"


def validate_folder(path: StrPath, manifest: Any = None) -> Path:
    """Return a results folder's path, unless writing there could overwrite the user's files."""
    folder = Path(path).expanduser()
    if not (folder / RUN_FILE).exists():
        files.check_holds_no_other_files(folder)
    written = [(folder / name).resolve() for name in (SENTENCES_FILE, CELLS_FILE, UTTERANCES_FILE)]
    if isinstance(manifest, str | Path) and Path(manifest).expanduser().resolve() in written:
        raise InputError(f"the results would overwrite {manifest}; copy it out of {folder}")
    return folder


@contextmanager
def open_store(folder: Path, reuse: bool) -> Iterator[StoredWork]:
    """Lock the folder, and read its journal."""
    with files.locked_folder(folder, "evaluation"):
        files.remove_partial_files(folder)
        yield StoredWork(folder, reuse)


class RunFile:
    """The content of `run.json`: the folder of each cell, and the file name of each sentence.

    A name, once given, never means anything else.
    """

    def __init__(
        self,
        store: StoredWork,
        model: dict[str, Any],
        sentences: SentenceSet,
        fingerprints: Sequence[str] = (),
    ) -> None:
        """Start or go on in the store's folder, which must not hold another model's work."""
        self._store = store
        self._file = store.folder / RUN_FILE
        self._header = {"model": model, "language": sentences.language}
        self._folders_by_cell: dict[str, list[str]] = {}  # by a cell's key, the latest last
        self._stem_by_sentence: dict[str, str] = {}  # by a sentence's key
        if self._file.exists():
            self._read(sentences, fingerprints)
        else:
            self.save()  # before any other file, which would make the folder look foreign

        self._taken_folders: set[str] = set()
        for names in self._folders_by_cell.values():
            self._taken_folders.update(name.casefold() for name in names)
        # For each cell's folder, the key of the provenance of each clip in it.
        self._clips_in: dict[str, list[str | None]] = defaultdict(list)
        for path, clip in store.clips.items():
            cell_folder = PurePosixPath(path).parts[1]
            self._clips_in[cell_folder].append(clip.provenance)
        self.stems = self._assign_stems(sentences.identities)

    def assign_folder(self, cell_key: str, label: str, provenance: Provenance) -> str:
        """The folder for a cell's clips. It is a new one if the stored clips cannot be used."""
        store = self._store
        current_key = store.register(provenance)
        folders = self._folders_by_cell.setdefault(cell_key, [])
        candidates = [] if provenance.unknowns else folders[::-1]
        usable = [name for name in candidates if store.are_fresh(self._clips_in[name], current_key)]
        if store.reuse:
            usable += candidates
        if usable:
            return max(usable, key=lambda name: len(self._clips_in[name]))

        if candidates:
            store.warn_of_stale_work(self._clips_in[candidates[0]], current_key)
        new_folder = folder_name(label, self._taken_folders)
        folders.append(new_folder)
        self._taken_folders.add(new_folder.casefold())
        return new_folder

    def copy_renamed(self, paths: Iterable[str]) -> None:
        """Fill paths from clips of the same sentence under another id, as when lines have moved."""
        store = self._store
        equal_stems = self._group_equal_sentences()
        for path in map(PurePosixPath, paths):
            if str(path) in store.clips:
                continue
            for stem in equal_stems[path.stem]:
                source = str(path.with_name(f"{stem}.wav"))
                if store.has_clip(source):
                    wav = files.read_bytes(store.folder / source)
                    store.put_clip(str(path), wav, store.clips[source])
                    break

    def save(self) -> None:
        content = {
            "format": RUN_FORMAT,
            **self._header,
            "cells": self._folders_by_cell,
            "sentences": self._stem_by_sentence,
        }
        files.write_json(self._file, content)

    def write_sentence_list(self, sentences: SentenceSet) -> None:
        """Write the list that seed-tts-eval's scorer takes, with the ids that name the WAVs."""
        lines = []
        for stem, sentence in zip(self.stems, sentences.sentences, strict=True):
            if isinstance(sentence.ref_audio, Path):
                clip = str(sentence.ref_audio.resolve())
                fields = [stem, sentence.ref_text or "", clip, sentence.text]
            else:
                fields = [stem, sentence.text]
            fields = [re.sub(r"[|\r\n]+", " ", field) for field in fields]
            lines.append("|".join(fields) + "\n")
        files.write_whole(self._store.folder / SENTENCES_FILE, "".join(lines))

    def _read(self, sentences: SentenceSet, fingerprints: Sequence[str]) -> None:
        stored = read_json(self._file)
        files.check_format(stored, RUN_FORMAT, self._file, "an evaluation's")
        try:
            stored = migrate_run_file(stored, sentences.identities, fingerprints)
            stored["model"] = {name: stored["model"].get(name) for name in self._header["model"]}
            self._folders_by_cell = dict(stored["cells"])
            self._stem_by_sentence = dict(stored["sentences"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self._file} is damaged: {error!r}") from None
        files.check_resumable(self._file.parent, stored, self._header, "results")

    def _assign_stems(self, identities: list[SentenceIdentity]) -> list[str]:
        """The name of each sentence's WAV file, without its suffix."""
        taken = {stem.casefold() for stem in self._stem_by_sentence.values()}
        stems = []
        for identity in identities:
            key = identity.key
            if key not in self._stem_by_sentence:
                new_stem = file_stem(identity.id, taken)
                self._stem_by_sentence[key] = new_stem
                taken.add(new_stem.casefold())
            stems.append(self._stem_by_sentence[key])
        return stems

    def _group_equal_sentences(self) -> dict[str, list[str]]:
        """For each stem, the stems of all the sentences that differ from it only in their ids."""
        stems_by_content = defaultdict(list)
        for key, stem in self._stem_by_sentence.items():
            content_key, _, _ = key.partition("-")
            stems_by_content[content_key].append(stem)
        return {stem: group for group in stems_by_content.values() for stem in group}
