"""A results folder while it fills: what it is for, and a log of what is done."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import (
    check_format,
    check_resumable,
    locked_folder,
    write_json,
    write_whole,
    writing,
)
from audex_jax.common.text_files import read_json

FORMAT = 1
IDENTITY_FILE, LOG_FILE, RESULTS_FILE = "run.json", "journal.jsonl", "results.json"
RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def file_stems(ids: list[str]) -> list[str]:
    """The ids themselves wherever they are safe as file names, and distinct on any disk."""
    stems, taken = [], set()
    for identifier in ids:
        stem = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[.-]', "_", identifier)
        stem = stem.encode()[:200].decode(errors="ignore")
        if stem != identifier or stem.casefold() in taken or RESERVED_ON_WINDOWS.fullmatch(stem):
            stem = f"{digest(identifier.encode())[:8]}-{stem}"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems


class Journal:
    """Records by kind and key. Each is on disk before it counts, and a later one replaces it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._log = folder, folder / LOG_FILE
        self._lock = threading.Lock()  # the judge has a thread of its own
        self._records: dict[tuple[str, str], Any] = {}
        content = self._log.read_bytes() if self._log.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]  # a kill can leave half a line
        for line in whole.splitlines():
            try:
                kind, key, value = json.loads(line)
            except (ValueError, TypeError):
                continue  # its work is simply done again
            self._records[kind, key] = value
        if whole != content:
            with writing(self._log):
                os.truncate(self._log, len(whole))

    def get(self, kind: str, key: str) -> Any:
        return self._records.get((kind, key))

    def put(self, kind: str, key: str, value: Any) -> None:
        line = json.dumps([kind, key, value])
        with self._lock, writing(self._log), self._log.open("a") as log:
            log.write(line + "\n")
        self._records[kind, key] = json.loads(line)[2]  # just as a resumed run will read it

    def adopt(self, other: "Journal") -> None:
        for (kind, key), value in other._records.items():  # noqa: SLF001
            if kind != "audio":
                self.put(kind, key, value)
            elif other.has_audio(key):
                self.put_audio(key, (other.folder / key).read_bytes(), value)

    def has_audio(self, path: str) -> bool:
        record, file = self.get("audio", path), self.folder / path
        return bool(record) and file.is_file() and digest(file.read_bytes()) == record["digest"]

    def put_audio(self, path: str, wav: bytes, facts: dict[str, Any]) -> None:
        with writing(self.folder / path):
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / path, wav)
        self.put("audio", path, facts | {"digest": digest(wav)})


@contextmanager
def open_journal(folder: Path, identity: dict[str, Any]) -> Iterator[Journal]:
    """Start or resume in `folder`, which must not hold the work of other settings."""
    with locked_folder(folder, "evaluation"):
        _claim(folder, identity)
        yield Journal(folder)


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    file = folder / IDENTITY_FILE
    if not file.exists():
        if any((folder / name).exists() for name in (LOG_FILE, RESULTS_FILE)):
            raise InputError(f"{folder} holds results of unknown settings; choose another folder")
        write_json(file, {"format": FORMAT, **identity})
        return
    check_format(earlier := read_json(file), FORMAT, file, "an evaluation's settings")
    check_resumable(folder, earlier, identity, "results")
