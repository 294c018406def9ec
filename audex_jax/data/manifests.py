"""Lists of sentences with their reference clips."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.data.records import read_records
from audex_jax.text.splitting import check_text

UNPRINTABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Sentence:
    id: str
    text: str
    ref_audio: Path | None = None
    ref_text: str | None = None
    origin: str = ""  # the file and line, for messages


def read_manifest(path: StrPath, *, references: bool = True) -> list[Sentence]:
    """Every row of the file. Clips are found from the file's folder, and must exist."""
    file = Path(path).expanduser()
    sentences: dict[str, Sentence] = {}
    for number, (line, fields) in enumerate(read_records(path), 1):
        origin = f"{path}, line {line}"
        try:
            sentence = _sentence(fields, number, origin, file.parent if references else None)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        if first := sentences.get(sentence.id):
            raise InputError(f"{origin}: the id {sentence.id!r:.60} is also at {first.origin}")
        sentences[sentence.id] = sentence
    if not sentences:
        raise InputError(f"{path} has no sentences")
    return list(sentences.values())


def _sentence(fields: dict[str, Any], number: int, origin: str, folder: Path | None) -> Sentence:
    text, identifier = text_of(fields), _optional(fields, "id") or f"{number:03d}"
    clip, ref_text = _optional(fields, "ref_audio"), _optional(fields, "ref_text")
    if folder is None or not (clip or ref_text):
        return Sentence(identifier, text, origin=origin)
    if not clip:
        raise InputError("there is a reference text but no reference clip")
    return Sentence(identifier, text, find_file(folder, clip, "reference clip"), ref_text, origin)


def text_of(fields: dict[str, Any]) -> str:
    if "text" not in fields:
        raise InputError("there is no text field")
    return check_text(_optional(fields, "text") or "")


def _optional(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if name == "id" and isinstance(value, int):
        return str(value)
    if not isinstance(value, str | None) or UNPRINTABLE.search(value or ""):
        raise InputError(f"{name} should be text, not {value!r:.40}")
    return (value or "").strip() or None


def find_file(folder: Path, name: Any, what: str) -> Path:
    if not isinstance(name, str) or UNPRINTABLE.search(name):
        raise InputError(f"the {what} should be a path, not {name!r:.40}")
    places = [folder / os.path.expanduser(own.strip()) for own in (name, name.replace("\\", "/"))]
    if not (found := next(filter(os.path.isfile, places), None)):
        raise InputError(f"there is no {what} {places[0]}")
    return found
