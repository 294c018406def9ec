"""Training rows: a text with its audio or its frames, from a manifest or from Python."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, SUFFIXES, is_audio, read_clip
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath
from audex_jax.common.text_files import read_json
from audex_jax.data.columns import named
from audex_jax.data.manifests import find_clip, find_file, text_of
from audex_jax.data.records import ManifestOptions, python_rows, read_records
from audex_jax.data.voices import is_name
from audex_jax.options.schema import VOICE_OPTIONS, Number, Options
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text

Data = StrPath | Iterable[Any]
HELD_OUT = 0.05
SPOKEN = ("audio", "frames", "speech")
ROW_OPTIONS = (*VOICE_OPTIONS, "ends", "words", "seed", "split", "preset")  # all others are ignored


class PreferencePair(NamedTuple):
    """Two takes of one text, each as audio, frames or a `Speech`."""

    preferred: Any
    rejected: Any


@dataclass(frozen=True)
class TrainingRow:
    origin: str
    text: str
    spoken: Any  # None in a prompt
    options: Options

    def options_under(self, voice: Options, family: str) -> Options:
        """`voice` applies unless the row has a reference clip of its own."""
        own = dict(self.options)
        if is_name(own.get("speaker")) and family != "ming":  # a corpus's name for the speaker
            del own["speaker"]
        return own if own.get("ref_audio") is not None else voice | own

    def voice_under(self, voice: Options, family: str) -> Options:
        options = self.options_under(voice, family)
        return {name: options.get(name) for name in VOICE_OPTIONS}


def read_rows(
    data: Data, how: ManifestOptions | None = None, *, prompts: bool = False
) -> list[TrainingRow]:
    """Every row, with all that can be checked without a model checked.

    Rows that are `prompts` need only a text, and may hold a pair of takes.
    """
    rows, how = [], how or ManifestOptions()
    for origin, make in _entries(data, how):
        with located(origin):
            spoken = (row := make(origin, prompts)).spoken
            for clip in filter(
                is_audio, spoken if isinstance(spoken, PreferencePair) else [spoken]
            ):
                read_clip(clip, MAX_ENCODED_SECONDS)
        rows.append(row)
    if not rows:
        raise InputError(
            f"{data if isinstance(data, str | os.PathLike) else 'the data'} has no rows"
        )
    return rows


def split_rows(
    rows: list[TrainingRow],
    validation: Data | float,
    seed: int,
    read: Callable[[Data], list[TrainingRow]],
) -> tuple[list[TrainingRow], list[TrainingRow]]:
    """Those to learn from, and those that are held out."""
    if not isinstance(validation, int | float | None):
        return rows, read(validation)
    count = math.floor(Number(float, 0, 0.5).check("validation", validation or 0) * len(rows))
    held_out = set(np.random.default_rng(seed).permutation(len(rows))[:count])
    taught = [row for index, row in enumerate(rows) if index not in held_out]
    return taught, [rows[index] for index in sorted(held_out)]


def _entries(
    data: Data, how: ManifestOptions
) -> Iterator[tuple[str, Callable[[str, bool], TrainingRow]]]:
    if isinstance(data, str | os.PathLike):
        records = read_records(data, how)
        return (
            (own.origin, partial(_from_manifest, own.fields, folder)) for folder, own in records
        )
    return (
        (f"row {n}", partial(_from_python, own, how)) for n, own in enumerate(python_rows(data))
    )


def _from_python(entry: Any, how: ManifestOptions, origin: str, is_prompt: bool) -> TrainingRow:
    if isinstance(entry, TrainingRow):
        return entry
    if is_prompt and not isinstance(entry, Mapping):
        is_pair = isinstance(entry, tuple | list) and len(entry) == 3
        entry = dict(
            zip(("text", *PreferencePair._fields), entry if is_pair else [entry], strict=False)
        )
    if isinstance(entry, Speech):
        return TrainingRow(origin, entry.text, entry, {})
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return TrainingRow(origin, check_text(entry[0]), entry[1], {})
    if not isinstance(entry, Mapping):
        raise InputError("a row should be (text, audio or frames), a Speech or a dict")
    fields = {**entry, **named(entry, how.column)}
    given = [value for name in SPOKEN if (value := fields.get(name)) is not None]
    if len(given) != 1 and not is_prompt:
        raise InputError(f"give one of {', '.join(SPOKEN)}")
    options = {name: fields[name] for name in ROW_OPTIONS if name in fields}
    if isinstance(options.get("speaker"), Integral):  # a corpus's number for the speaker
        del options["speaker"]
    spoken = _pair(fields, lambda take: take) if is_prompt else _span(given[0], fields)
    return TrainingRow(origin, check_text(fields["text"]), spoken, options)


def _pair(fields: Mapping[str, Any], read: Callable[[Any], Any]) -> PreferencePair | None:
    takes = [read(fields[name]) for name in PreferencePair._fields if fields.get(name) is not None]
    if len(takes) == 1:
        raise InputError("a pair needs both preferred and rejected")
    return PreferencePair(*takes) if takes else None


def _take_in(folder: Path, value: Any) -> Any:
    is_frames = isinstance(value, list) or str(value).strip().endswith(("]", ".npy", ".json"))
    if not is_frames:
        return find_clip(folder, value, "audio file")
    return _whole_as_integers(_inline_or_file(value, folder, "file of frames"))


def _from_manifest(
    record: dict[str, Any], folder: Path, origin: str, is_prompt: bool
) -> TrainingRow:
    fields = {
        name: value
        for name, value in record.items()
        if value is not None and not (isinstance(value, str) and not value)
    }
    text, options = text_of(record), dict[str, Any]()
    if not (is_prompt or {"audio", "frames", "ref_text"} & set(fields)) and "ref_audio" in fields:
        fields["audio"] = fields.pop("ref_audio")  # `id|text|clip` has no other clip to learn from
    if reference := find_clip(folder, fields.get("ref_audio"), "reference clip"):
        options = {"ref_audio": reference, "ref_text": fields.get("ref_text")}
    if is_prompt:
        return TrainingRow(origin, text, _pair(fields, partial(_take_in, folder)), options)
    if "words" in fields:
        options["words"] = _inline_or_file(fields["words"], folder, "file of words")
    if "frames" in fields:
        frames = _inline_or_file(fields["frames"], folder, "file of frames")
        return TrainingRow(origin, text, _whole_as_integers(frames), options)
    if audio := find_clip(folder, fields.get("audio"), "audio file"):
        return TrainingRow(origin, text, _span(audio, fields), options)
    name = str(fields.get("id", fields.get("name", "")))
    files = [name + suffix for suffix in ("", ".wav", ".flac", ".ogg", *SUFFIXES[::-1])]
    places = (folder / f"{within}{file}" for within in ("", "wavs/", "wav/") for file in files)
    if not name or not (clip := next(filter(os.path.isfile, places), None)):
        raise InputError(
            "there is no audio or frames field, and no audio file named by the row's id"
        )
    return TrainingRow(origin, text, clip, options)


def _span(audio: Any, fields: Mapping[str, Any]) -> Any:
    """With an `offset`, as in NeMo's manifests, a row is a part of its file."""
    if fields.get("offset") is None or not isinstance(audio, str | os.PathLike):
        return audio
    try:
        seconds = {name: float(fields[name]) for name in ("offset", "duration") if fields.get(name)}
    except (TypeError, ValueError):
        raise InputError("offset and duration should be numbers of seconds") from None
    return {"path": audio, **seconds}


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
