"""Digests of rows as the user gave them, with the files that they name."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from audex_jax.audio.clips import read_audio
from audex_jax.common.caching import content_digest
from audex_jax.common.files import reading
from audex_jax.synthesis.speech import Speech


class _File(NamedTuple):
    """A file, with the two facts by which it is taken to be unchanged."""

    path: str
    size: int
    modified_ns: int


class SourceDigests:
    """Two digests of `value`, which holds texts, arrays, voices and paths in any nesting."""

    def __init__(self, value: Any) -> None:
        self._in_memory = hashlib.sha256()
        self._files: list[_File] = []
        for part in _parts_of(value):
            if isinstance(part, _File):
                self._files.append(part)
                part = "a file"
            self._in_memory.update(f"{part}\n".encode())

    @cached_property
    def stamp(self) -> str:
        """A digest that reads no file, and that changes if one is edited, moved or copied."""
        return self._digest_with(self._files)

    @cached_property
    def content(self) -> str:
        """A digest that depends on what the files hold, and not on where they are."""
        return self._digest_with([_digest_file(file) for file in self._files])

    def _digest_with(self, files: list[Any]) -> str:
        digest = self._in_memory.copy()
        digest.update(repr(files).encode())
        return digest.hexdigest()[:16]


def digest_options(options: Mapping[str, Any]) -> str:
    """A digest of those `options` that are set, such as a run's voice."""
    set_options = {name: value for name, value in options.items() if value is not None}
    return SourceDigests(set_options).content


def _parts_of(value: Any) -> Iterator[str | _File]:
    """Yield each file in `value`, and a description of all else."""
    if isinstance(value, str | os.PathLike) and os.path.isfile(os.path.expanduser(value)):
        path = Path(value).expanduser().absolute()
        status = path.stat()
        yield _File(str(path), status.st_size, status.st_mtime_ns)
    elif isinstance(value, Speech):  # its timing differs each time that it is spoken
        yield from _parts_of([(piece.text, piece.rows, piece.flags) for piece in value.pieces])
    elif is_dataclass(value):
        yield from _parts_of(vars(value))
    elif hasattr(value, "get_all_samples"):  # a decoder of Hugging Face's datasets
        yield from _parts_of(read_audio(value))
    elif isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield f"{name!r}:"
            yield from _parts_of(value[name])
    elif isinstance(value, bytes | bytearray | memoryview):
        yield hashlib.sha256(value).hexdigest()
    elif hasattr(value, "__array__") or _is_list_of_numbers(value):
        yield content_digest(np.asarray(value))
    elif isinstance(value, list | tuple):
        yield f"{len(value)} items"
        for item in value:
            yield from _parts_of(item)
    else:
        yield ascii(value)


def _is_list_of_numbers(value: Any) -> bool:
    """Whether `value` is a list that makes one numeric array, as frames in JSON do."""
    if not isinstance(value, list):
        return False
    try:
        return np.asarray(value).dtype.kind in "iuf"
    except ValueError:  # it is ragged
        return False


@lru_cache(maxsize=1024)  # many rows may be parts of one long recording
def _digest_file(file: _File) -> str:
    with reading(file.path), Path(file.path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
