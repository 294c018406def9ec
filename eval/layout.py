"""`run.json`: what a results folder is for, and where it keeps each cell and sentence."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from audex_jax.common.errors import InputError
from audex_jax.common.files import check_format, check_resumable, write_json
from audex_jax.common.text_files import read_json
from eval.journal import LOG_FILE, RESULTS_FILE, digest, key_of
from eval.summary import label_of, varying

FORMAT = 2
FILE = "run.json"
RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


class Row(NamedTuple):
    """A sentence, with its reference clip as a digest."""

    id: str
    text: str
    clip: str | None = None
    clip_text: str | None = None


def digests_of(rows: Sequence[Row]) -> dict[str, str]:
    others = [(row.id, row.clip, row.clip_text) for row in rows]
    return {
        "hash": digest(json.dumps([row.text for row in rows]).encode()),
        "ids_and_clips": digest(json.dumps(others).encode()),
    }


def file_stem(name: str, taken: Collection[str] = ()) -> str:
    """The name itself if it is safe as a file's, and on any disk distinct from those `taken`."""
    stem = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[.-]', "_", name)
    stem = stem.encode()[:200].decode(errors="ignore")
    if stem != name or stem.casefold() in taken or RESERVED_ON_WINDOWS.fullmatch(stem):
        stem = f"{digest(name.encode())[:8]}-{stem}"
    while stem.casefold() in taken:
        stem = f"{digest(stem.encode())[:8]}{stem[8:]}"
    return stem


class Names:
    """From keys to file names. A name, once given, never means anything else."""

    def __init__(self, by_key: dict[str, str]) -> None:
        self.by_key, self._taken = by_key, {name.casefold() for name in by_key.values()}

    def of(self, key: str, wanted: str) -> str:
        if key not in self.by_key:
            self.by_key[key] = file_stem(wanted, self._taken)
            self._taken.add(self.by_key[key].casefold())
        return self.by_key[key]


class Layout:
    def __init__(
        self, folder: Path, model: dict[str, Any], language: str, rows: Sequence[Row]
    ) -> None:
        """Start or go on in `folder`, which must not hold the work of another model."""
        self._file, self._header = folder / FILE, {"model": model, "language": language}
        self._cells, self._sentences = Names({}), Names({})
        if not self._file.exists():
            if any((folder / name).exists() for name in (LOG_FILE, RESULTS_FILE)):
                raise InputError(
                    f"{folder} holds results of unknown settings; choose another folder"
                )
            return
        check_format(earlier := read_json(self._file), FORMAT, self._file, "an evaluation's")
        try:
            if earlier["format"] == 1:
                earlier["language"] = earlier["set"]["language"]
            kept = {name: earlier["model"].get(name) for name in model}
            check_resumable(folder, earlier | {"model": kept}, self._header, "results")
            if earlier["format"] == 1:
                self._migrate(earlier, rows)
            else:
                self._cells, self._sentences = Names(earlier["cells"]), Names(earlier["sentences"])
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self._file} is damaged: {error!r}") from None

    def folder_of(self, label: str, settings: dict[str, Any], *differences: Any) -> str:
        """`differences` are all else that sets the cell's audio apart from the model's own."""
        wanted = label.replace(", ", "_").replace(" ", "-")
        return self._cells.of(key_of(settings, *differences), wanted)

    def stem_of(self, row: Row) -> str:
        return self._sentences.of(f"{key_of(*row[1:])}-{key_of(row.id)}", row.id)

    def aliases(self) -> dict[str, list[str]]:
        """For each stem, those that hold the same text and clip under any id."""
        groups: dict[str, list[str]] = {}
        for key, stem in self._sentences.by_key.items():
            groups.setdefault(key.partition("-")[0], []).append(stem)
        return {stem: group for group in groups.values() for stem in group}

    def save(self) -> None:
        tables = {"cells": self._cells.by_key, "sentences": self._sentences.by_key}
        write_json(self._file, {"format": FORMAT, **self._header, **tables})

    def _migrate(self, earlier: dict[str, Any], rows: Sequence[Row]) -> None:
        """Format 1 has its names by rule, and only a digest of its sentences."""
        folder, names = self._file.parent, varying(earlier["settings"])
        for settings in earlier["settings"]:
            self.folder_of(label_of({name: settings[name] for name in names}), settings)
        candidates = [list(rows[: earlier["set"]["sentences"]])]
        if (folder / RESULTS_FILE).is_file():
            given, listed = {row[:2]: row for row in rows}, read_json(folder / RESULTS_FILE)
            pairs = [(own["id"], own["text"]) for own in listed["runs"][0]["utterances"]]
            candidates += [[given.get(own, Row(*own)) for own in pairs], [Row(*o) for o in pairs]]
        fitting = (own for own in candidates if digests_of(own).items() <= earlier["set"].items())
        if not (known := next(fitting, None)):
            raise InputError(
                f"{folder} holds a different set, in an older format; "
                "put its sentences first, or choose another folder"
            )
        for row in known:
            self.stem_of(row)
