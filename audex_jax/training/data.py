"""Training rows: a text with its audio or its frames, from a manifest or from Python."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, SUFFIXES, read_clip
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, read_json
from audex_jax.data.manifests import find_file, text_of
from audex_jax.data.records import read_records
from audex_jax.scoring.recordings import is_audio
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text

Data = StrPath | Iterable[Any]
SPOKEN = ("audio", "frames", "speech")


@dataclass(frozen=True)
class Row:
    origin: str
    text: str
    spoken: Any
    options: dict[str, Any]


def read_rows(data: Data) -> list[Row]:
    """Every row, with all that can be checked without a model checked."""
    is_manifest = isinstance(data, str | os.PathLike)
    if not is_manifest and (isinstance(data, Mapping) or not isinstance(data, Iterable)):
        raise InputError("the data should be a manifest, or a list of (text, audio or frames)")
    rows = []
    for origin, entry in _entries(data):
        try:
            if is_manifest:
                row = _from_manifest(origin, entry, Path(str(data)).expanduser().parent)
            else:
                row = _from_python(origin, entry)
            if is_audio(row.spoken):
                read_clip(row.spoken, MAX_ENCODED_SECONDS)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        rows.append(row)
    if not rows:
        raise InputError(f"{data if is_manifest else 'the data'} has no rows")
    return rows


def _entries(data: Data) -> Iterator[tuple[str, Any]]:
    if isinstance(data, str | os.PathLike):
        return ((f"{data}, line {line}", fields) for line, fields in read_records(data))
    return ((f"row {index}", entry) for index, entry in enumerate(data))


def _from_python(origin: str, entry: Any) -> Row:
    if isinstance(entry, Row):
        return entry
    if isinstance(entry, Speech):
        return Row(origin, entry.text, entry, {})
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return Row(origin, check_text(entry[0]), entry[1], {})
    if not isinstance(entry, Mapping):
        raise InputError("a row should be (text, audio or frames), a Speech or a dict")
    options = dict(entry)
    given = [value for name in SPOKEN if (value := options.pop(name, None)) is not None]
    if len(given) != 1:
        raise InputError(f"give one of {', '.join(SPOKEN)}")
    return Row(origin, check_text(options.pop("text", None)), given[0], options)


def _from_manifest(origin: str, record: dict[str, Any], folder: Path) -> Row:
    fields = {name: value for name, value in record.items() if name and value not in (None, "")}
    text, options = text_of(record), {}
    if not {"audio", "frames"} & set(fields) and "ref_text" not in fields and "ref_audio" in fields:
        fields["audio"] = fields.pop("ref_audio")  # `id|text|clip` has no other clip to learn from
    if "ref_audio" in fields:
        options = {
            "ref_audio": find_file(folder, fields["ref_audio"], "reference clip"),
            "ref_text": fields.get("ref_text"),
        }
    if "words" in fields:
        options["words"] = _inline_or_file(fields["words"], folder, "file of words")
    if "frames" in fields:
        frames = _inline_or_file(fields["frames"], folder, "file of frames")
        return Row(origin, text, _whole_as_integers(frames), options)
    if "audio" in fields:
        return Row(origin, text, find_file(folder, fields["audio"], "audio file"), options)
    name = str(fields.get("id", ""))
    files = [name + suffix for suffix in ("", *SUFFIXES)]
    places = (folder / f"{within}{file}" for within in ("", "wavs/") for file in files)
    if not name or not (clip := next(filter(os.path.isfile, places), None)):
        raise InputError(
            "there is no audio or frames field, and no audio file named by the row's id"
        )
    return Row(origin, text, clip, options)


def _whole_as_integers(frames: Any) -> Any:
    """Data frames and spreadsheets write the code 12 as 12.0."""
    try:
        array = np.asarray(frames)
    except ValueError:  # ragged, which is reported with the frames' other faults
        return frames
    is_whole = array.dtype.kind == "f" and (np.abs(array) < 2**24).all() and not (array % 1).any()
    return array.astype(np.int32) if is_whole else frames


def _inline_or_file(value: Any, folder: Path, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        if value.lstrip().startswith(("[", "{")):
            return json.loads(value)
        file = find_file(folder, value, what)
        return np.array(np.load(file, mmap_mode="r")) if file.suffix == ".npy" else read_json(file)
    except InputError:
        raise
    except Exception as error:  # NumPy's reader raises many kinds
        raise InputError(f"cannot read {value!r:.60}: {error}") from None
