"""The log of the work that a results folder holds."""

import hashlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from audex_jax.audio.clips import Audio, read_audio
from audex_jax.audio.writing import encode_audio
from audex_jax.common.files import read_bytes, write_whole, writing
from audex_jax.common.functions import function_digest

Function = Callable[..., Any]

LOG_FILE, RESULTS_FILE = "journal.jsonl", "results.json"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def key_of(*parts: Any) -> str:
    return digest(json.dumps(parts, sort_keys=True).encode())


def as_wav(audio: Audio) -> bytes:
    """A WAV file is kept byte for byte."""
    is_wav = isinstance(audio, Path) and audio.suffix.lower() == ".wav"
    return read_bytes(str(audio)) if is_wav else encode_audio(*read_audio(audio))


class Journal:
    """Records by kind and key. Each is on disk before it counts, and a later one replaces it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._log = folder, folder / LOG_FILE
        self._lock = threading.Lock()  # the judge has a thread of its own
        self._records: dict[tuple[str, str | None], Any] = {}
        self.versions: dict[int, str] = {}  # of the user's functions, by their ids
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

    def get(self, kind: str, key: str | None) -> Any:
        return self._records.get((kind, key))

    def put(self, kind: str, key: str | None, value: Any) -> None:
        line = json.dumps([kind, key, value])
        with self._lock, writing(self._log), self._log.open("a") as log:
            log.write(line + "\n")
        self._records[kind, key] = json.loads(line)[2]  # just as a resumed run will read it

    def adopt(self, other: "Journal") -> None:
        for (kind, key), value in other._records.items():  # noqa: SLF001
            if kind != "audio":
                self.put(kind, key, value)
            elif key and other.has_audio(key):
                self.put_audio(key, (other.folder / key).read_bytes(), value)

    def has_audio(self, path: str) -> bool:
        record, file = self.get("audio", path), self.folder / path
        return bool(record) and file.is_file() and digest(file.read_bytes()) == record["digest"]

    def put_audio(self, path: str, wav: bytes, facts: dict[str, Any]) -> None:
        self._write(path, wav)
        self.put("audio", path, facts | {"digest": digest(wav)})

    def put_reference(self, audio: Audio) -> str:
        """Keep a reference clip, so that voices can be compared later. Returns its path."""
        path = f"references/{digest(wav := as_wav(audio))}.wav"
        if not (self.folder / path).is_file():
            self._write(path, wav)
        return path

    def _write(self, path: str, wav: bytes) -> None:
        with writing(self.folder / path):
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / path, wav)

    @contextmanager
    def following(self, functions: Sequence[Function]) -> Iterator[None]:
        """Settle each function's version before it is first called.

        A function may change itself as it works, as one does that loads a model on first use or
        counts its calls. What it has become by the end is then noted as the same version.
        """
        for function in functions:
            found = function_digest(function) or secrets.token_hex(8)
            self.versions[id(function)] = self.get("became", found) or found
        try:
            yield
        finally:
            for function in functions:
                version, after = self.versions[id(function)], function_digest(function)
                if after not in (None, version) and self.get("became", after) != version:
                    self.put("became", after, version)
