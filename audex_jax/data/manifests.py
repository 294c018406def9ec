"""Lists of sentences with their reference clips."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from more_itertools import all_unique, unique_everseen

from audex_jax.audio.clips import Audio
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath
from audex_jax.data.columns import standardize_fields
from audex_jax.data.fields import find_clip, get_identifier, get_string, get_text
from audex_jax.data.readers import iterate_python_rows, read_records
from audex_jax.data.records import ManifestOptions, ManifestRecord
from audex_jax.text.splitting import check_text


@dataclass(frozen=True)
class Sentence:
    """A text to speak, with any clip whose voice it is to have."""

    id: str
    text: str
    ref_audio: Audio | None = field(default=None, hash=False)
    ref_text: str | None = None
    origin: str = ""  # the file and line, for messages


class _Entry(NamedTuple):
    """A sentence whose id may yet be replaced by its row's name."""

    sentence: Sentence  # its id is its number, if the row has none
    name: str | None = None  # only of a row without an id


def read_manifest(
    source: StrPath | Iterable[Any],
    options: ManifestOptions | None = None,
    *,
    references: bool = True,
    distinct: bool = False,
    limit: int | None = None,
) -> list[Sentence]:
    """Read the sentences of a file or a list.

    Args:
        source: A manifest, or rows that are texts or dicts.
        options: How to read a manifest that could mean two things.
        references: Whether to take the reference clips, which must then exist.
        distinct: Whether to keep only the first row of each text.
        limit: The most sentences to keep. The rest of the source is not read.
    """
    options = options or ManifestOptions()
    if isinstance(source, str | os.PathLike):
        source_name = f"{source}"
        entries = _read_file(source, options, references)
    else:
        source_name = "the list"
        entries = _read_python_rows(source, options, references)
    if distinct:
        entries = unique_everseen(entries, key=lambda entry: entry.sentence.text)
    selected = list(islice(entries, limit))
    if not selected:
        raise InputError(f"{source_name} has no sentences")
    sentences = _use_names_as_ids(selected)
    _check_unique_ids(sentences)
    return sentences


def _read_file(path: StrPath, options: ManifestOptions, references: bool) -> Iterator[_Entry]:
    for number, record in enumerate(read_records(path, options), 1):
        with located(record.origin):
            entry = _parse_record(record, number, references)
        yield entry


def _read_python_rows(rows: Any, options: ManifestOptions, references: bool) -> Iterator[_Entry]:
    for number, row in enumerate(iterate_python_rows(rows), 1):
        origin = f"text {number}"
        with located(origin):
            if isinstance(row, Mapping):
                record = ManifestRecord(origin, standardize_fields(row, options.column))
                entry = _parse_record(record, number, references)
            else:  # a bare text is spoken verbatim, with any space around it
                entry = _Entry(Sentence(_default_id(number), check_text(row), origin=origin))
        yield entry


def _parse_record(record: ManifestRecord, number: int, references: bool) -> _Entry:
    fields = record.fields
    text = get_text(fields)
    row_id = get_identifier(fields, "id")
    name = None if row_id else get_identifier(fields, "name")
    ref_audio = ref_text = None
    if references:
        ref_audio = find_clip(record.folder, fields.get("ref_audio"), "reference clip")
        ref_text = get_string(fields, "ref_text")
        if ref_text and not ref_audio:
            raise InputError("there is a reference text but no reference clip")
    sentence = Sentence(row_id or _default_id(number), text, ref_audio, ref_text, record.origin)
    return _Entry(sentence, name)


def _default_id(number: int) -> str:
    return f"{number:03d}"


def _use_names_as_ids(entries: list[_Entry]) -> list[Sentence]:
    """The sentences, with their names as ids unless one repeats: then they name speakers."""
    if not all_unique(entry.name for entry in entries if entry.name):
        return [entry.sentence for entry in entries]
    return [replace(sentence, id=name or sentence.id) for sentence, name in entries]


def _check_unique_ids(sentences: list[Sentence]) -> None:
    origin_by_id: dict[str, str] = {}
    for sentence in sentences:
        if sentence.id in origin_by_id:
            raise InputError(
                f"{sentence.origin}: the id {sentence.id!r:.60} "
                f"is also at {origin_by_id[sentence.id]}"
            )
        origin_by_id[sentence.id] = sentence.origin
