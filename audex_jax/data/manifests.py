"""Lists of sentences with their reference clips."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

from more_itertools import all_unique, unique_everseen

from audex_jax.audio.clips import Audio, is_audio
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath
from audex_jax.data.columns import ManifestRecord, named
from audex_jax.data.records import ManifestOptions, python_rows, read_records
from audex_jax.text.splitting import check_text

UNPRINTABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Sentence:
    id: str
    text: str
    ref_audio: Audio | None = field(default=None, hash=False)
    ref_text: str | None = None
    origin: str = ""  # the file and line, for messages


def read_manifest(
    source: StrPath | Iterable[Any],
    how: ManifestOptions | None = None,
    *,
    references: bool = True,
    distinct: bool = False,
    limit: int | None = None,
) -> list[Sentence]:
    """The rows of a file or a list, read only as far as `limit` needs. Their clips must exist."""
    rows = _sentences(source, how or ManifestOptions(), references)
    rows = unique_everseen(rows, lambda row: row[0].text) if distinct else rows
    kept = list(islice(rows, limit))
    if not kept:
        raise InputError(
            f"{source if isinstance(source, str | os.PathLike) else 'the list'} has no sentences"
        )
    # A name that repeats is a speaker's.
    are_ids = all_unique(name for _, name in kept if name)
    sentences: dict[str, Sentence] = {}
    for row, name in kept:
        row = replace(row, id=name) if name and are_ids else row
        if first := sentences.get(row.id):
            raise InputError(f"{row.origin}: the id {row.id!r:.60} is also at {first.origin}")
        sentences[row.id] = row
    return list(sentences.values())


def _sentences(
    source: Any, how: ManifestOptions, references: bool
) -> Iterator[tuple[Sentence, str | None]]:
    """Each with its name, if it has no id."""
    is_file = isinstance(source, str | os.PathLike)
    records = read_records(source, how) if is_file else _python_records(source, how)
    for number, (folder, (origin, fields)) in enumerate(records, 1):
        with located(origin):
            text, given = text_of(fields), _optional(fields, "id")
            name = None if given else _optional(fields, "name")
            clip, ref_text = fields.get("ref_audio") if references else None, None
            if clip := find_clip(folder, clip, "reference clip"):
                ref_text = _optional(fields, "ref_text")
            elif references and _optional(fields, "ref_text"):
                raise InputError("there is a reference text but no reference clip")
        yield Sentence(given or f"{number:03d}", text, clip, ref_text, origin), name


def _python_records(rows: Any, how: ManifestOptions) -> Iterator[tuple[Path, ManifestRecord]]:
    for number, row in enumerate(python_rows(rows), 1):
        with located(origin := f"text {number}"):
            fields = (
                named(row, how.column) if isinstance(row, Mapping) else {"text": check_text(row)}
            )
        yield Path(), ManifestRecord(origin, fields | {"is_verbatim": not isinstance(row, Mapping)})


def text_of(fields: dict[str, Any]) -> str:
    return (
        fields["text"] if fields.get("is_verbatim") else check_text(_optional(fields, "text") or "")
    )


def _optional(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if name in ("id", "name") and isinstance(value, Real):
        return str(value).removesuffix(".0")
    if not isinstance(value, str | None) or UNPRINTABLE.search(value or ""):
        raise InputError(f"{name} should be text, not {value!r:.40}")
    return (value or "").strip() or None


def find_clip(folder: Path, value: Any, what: str) -> Audio | None:
    """A row's audio: a path from `folder`, or the audio itself."""
    value = value() if callable(value) else value  # a corpus looks it up only when it is wanted
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or (
        isinstance(value, str | Mapping)
        and not (value.strip() if isinstance(value, str) else len(value))
    ):
        return None
    if isinstance(value, dict) and set(value) <= {"path", "bytes"} and not value.get("bytes"):
        return find_file(folder, value.get("path"), what)
    return (
        value if is_audio(value) and not isinstance(value, str) else find_file(folder, value, what)
    )


def find_file(folder: Path, name: Any, what: str) -> Path:
    if not isinstance(name, str) or UNPRINTABLE.search(name):
        raise InputError(f"the {what} should be a path, not {name!r:.40}")
    names = [os.path.expanduser(own.strip()) for own in (name, name.replace("\\", "/"))]
    places = [folder / within / own for within in ("", "clips") for own in names]  # as Common Voice
    if not (found := next(filter(os.path.isfile, places), None)):
        raise InputError(f"there is no {what} {places[0]}")
    return found
