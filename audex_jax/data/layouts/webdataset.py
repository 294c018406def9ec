"""WebDataset's shards: tar files in which a sample's members are adjacent and share a name."""

import io
import json
import tarfile
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import reading
from audex_jax.common.text_files import decoded_lines
from audex_jax.data.columns import is_audio_path, standardize_fields
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

TEXT_COLUMNS = {"txt": "text", "normalized.txt": "normalized_text"}  # by how a member's name ends


def read_shard(source: Source) -> Iterator[ManifestRecord]:
    """Yield a record for each sample, whose text is in a `.txt` member or in a `.json` one."""
    try:
        with tarfile.open(source.path) as archive:
            members = (member for member in archive if member.isfile())
            for key, sample in groupby(filter(_key_of, members), _key_of):
                origin = f"{source.path}, sample {key}"
                try:
                    record = ManifestRecord(origin, _read_sample(key, sample, archive, source))
                except InputError as error:
                    record = ManifestRecord(origin, {}, fault=str(error))
                yield record
    except (tarfile.TarError, EOFError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"cannot read {source.path} as a tar file: {reason}") from None


def _key_of(member: tarfile.TarInfo) -> str:
    """A member's path up to the first dot in its name, which for a hidden file is empty."""
    path = PurePosixPath(member.name)
    stem, _, _ = path.name.partition(".")
    return str(path.with_name(stem)) if stem else ""


def _read_sample(
    key: str, members: Iterator[tarfile.TarInfo], archive: tarfile.TarFile, source: Source
) -> dict[str, Any]:
    values: dict[str, Any] = {}  # by the rest of each member's name, or by their keys in JSON
    clips = []
    for member in members:
        _, _, kind = PurePosixPath(member.name).name.lower().partition(".")
        if is_audio_path(member.name):
            clips.append(_open_clip(member, archive, source))
        elif kind.endswith("txt"):
            name = TEXT_COLUMNS.get(kind, kind.removesuffix(".txt"))
            values[name] = _read_text(member, archive, source)
        elif kind.endswith("json"):
            values |= _parse_object(_read_text(member, archive, source), member.name)
    if len(clips) > 1:
        raise InputError(f"there are {len(clips)} audio files, and only one can be the row's")
    if not values:
        raise InputError("no .txt or .json is next to its audio; pack it with tar --sort=name")
    fields = {"id": PurePosixPath(key).name} | standardize_fields(values, source.options.column)
    if clips:
        fields["audio"] = clips[0]
    return fields


def _read_bytes(member: tarfile.TarInfo, archive: tarfile.TarFile) -> bytes:
    stream = archive.extractfile(member)
    return stream.read() if stream else b""


def _read_text(member: tarfile.TarInfo, archive: tarfile.TarFile, source: Source) -> str:
    stream = io.BytesIO(_read_bytes(member, archive))
    return "".join(decoded_lines(stream, member.name, source.options.encoding))


def _parse_object(text: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{name} is not a JSON object") from None


def _open_clip(
    member: tarfile.TarInfo, archive: tarfile.TarFile, source: Source
) -> dict[str, bytes] | Callable[[], dict[str, bytes]]:
    """The clip, or a function that reads it, so that a reader of texts can pass over it."""
    if not isinstance(archive.fileobj, io.BufferedReader):  # compressed, so it is read in order
        return {"bytes": _read_bytes(member, archive)}

    def read_clip() -> dict[str, bytes]:
        with reading(source.path), source.path.open("rb") as stream:
            stream.seek(member.offset_data)
            return {"bytes": stream.read(member.size)}

    return read_clip
