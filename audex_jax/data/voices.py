"""A voice to clone: a clip's frames and transcript, as a small JSON file."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_json
from audex_jax.common.text_files import read_json

FORMAT = 1
OUTETTS_INTERFACE = 3


@dataclass(frozen=True)
class Word:
    """One word of a clip, for a family whose prompt describes each."""

    text: str
    frames: int
    seconds: float
    energy: int = 0
    spectral_centroid: int = 0
    pitch: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Voice:
    """A reference clip as a family's codec frames, with its transcript. `TTS.voice` makes one."""

    family: str
    frames: Shaped[np.ndarray, "T K"]  # codes, or float latents
    text: str = ""
    words: tuple[Word, ...] = ()
    embeddings: Float[np.ndarray, "speakers width"] | None = None

    def save(self, path: StrPath) -> Path:
        """Write a JSON file at `path`, which `load_voice` reads."""
        return write_json(path, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """The content of its file."""
        fields = {"format": FORMAT, "family": self.family, "text": self.text}
        fields["words"] = list(map(asdict, self.words))
        fields["latents" if self.frames.dtype.kind == "f" else "codes"] = _as_lines(self.frames.T)
        if self.embeddings is not None:
            fields["embeddings"] = _as_lines(self.embeddings)
        return fields

    def __repr__(self) -> str:
        return f"Voice({self.family}, {len(self.frames)} frames, {self.text!r:.60})"


class VoiceName(str):
    """A built-in voice's name, which is never taken for a file's."""


def is_name(speaker: Any) -> bool:
    """Whether `speaker` names a voice that is built into the weights, rather than a file."""
    return isinstance(speaker, VoiceName) or (
        isinstance(speaker, str)
        and not re.search(r"[/\\]|\.json$", speaker)
        and not os.path.isfile(speaker)
    )


def load_voice(source: StrPath | Mapping[str, Any]) -> Voice:
    """Read a voice file, or a speaker profile in the format of OuteTTS's authors."""
    name = "speaker" if isinstance(source, Mapping) else source
    fields = source if isinstance(source, Mapping) else read_json(source)
    is_profile = isinstance(fields, Mapping) and "words" in fields and "format" not in fields
    if not is_profile:
        check_format(fields, FORMAT, name, "a voice file")
    elif (version := fields.get("interface_version", 2)) != OUTETTS_INTERFACE:
        raise InputError(
            f"{name} is an OuteTTS profile of interface_version {version!r:.20}; "
            f"OuteTTS 1.0 needs version {OUTETTS_INTERFACE}, so make it again from the clip"
        )
    try:
        voice = _from_profile(fields) if is_profile else _from_file(fields)
        if voice.words and sum(word.frames for word in voice.words) != len(voice.frames):
            raise ValueError("its words do not add up to its codes")
    except KeyError as error:
        raise InputError(f"{name} is damaged: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{name} is damaged: {error}") from None
    return voice


def _as_lines(table: np.ndarray) -> list[str]:
    """A string for each row keeps the file short and readable."""
    return [" ".join(map(str, row)) for row in table]


def _from_lines(lines: list[str], dtype: type) -> np.ndarray:
    return np.array([line.split() for line in lines], dtype)


def _from_file(fields: Mapping[str, Any]) -> Voice:
    if "latents" in fields:
        frames = _from_lines(fields["latents"], np.float32)
    else:
        frames = _from_lines(fields["codes"], np.int32)
    embeddings = _from_lines(fields["embeddings"], np.float32) if "embeddings" in fields else None
    words = tuple(_word(**word) for word in fields["words"])
    return Voice(_string(fields["family"]), frames.T, _string(fields["text"]), words, embeddings)


def _from_profile(fields: Mapping[str, Any]) -> Voice:
    words: list[Word] = []
    frames: list[tuple[int, int]] = []
    for word in fields["words"]:
        frames += zip(word["c1"], word["c2"], strict=True)
        features = word.get("features") or {}
        known = {name: features.get(name, 0) for name in ("energy", "spectral_centroid", "pitch")}
        words.append(_word(word["word"], len(word["c1"]), word["duration"], **known))
    return Voice("outetts", np.array(frames, np.int32), _string(fields["text"]), tuple(words))


def _word(text: Any, frames: Any, seconds: Any, **features: Any) -> Word:
    if not 0 <= seconds < math.inf or frames < 0:
        raise ValueError(f"the word {text!r:.40} has a length of {seconds} s and {frames} frames")
    measures = {name: int(value) for name, value in features.items()}
    return Word(_string(text), int(frames), float(seconds), **measures)


def _string(value: Any) -> str:
    return str.encode(value).decode()  # refuses other types, and lone surrogates
