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
WORD_FEATURES = ("energy", "spectral_centroid", "pitch")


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
        frames_key = "latents" if self.frames.dtype.kind == "f" else "codes"
        fields = {
            "format": FORMAT,
            "family": self.family,
            "text": self.text,
            "words": [asdict(word) for word in self.words],
            frames_key: _array_to_lines(self.frames.T),
        }
        if self.embeddings is not None:
            fields["embeddings"] = _array_to_lines(self.embeddings)
        return fields

    def __repr__(self) -> str:
        return f"Voice({self.family}, {len(self.frames)} frames, {self.text!r:.60})"


class VoiceName(str):
    """A built-in voice's name, which is never taken for a file's."""


def is_name(speaker: Any) -> bool:
    """Whether `speaker` names a voice that is built into the weights, rather than a file."""
    if isinstance(speaker, VoiceName):
        return True
    if not isinstance(speaker, str):
        return False
    looks_like_path = re.search(r"[/\\]|\.json$", speaker)
    return not looks_like_path and not os.path.isfile(speaker)


def load_voice(source: StrPath | Mapping[str, Any]) -> Voice:
    """Read a voice file, or a speaker profile in the format of OuteTTS's authors."""
    name: StrPath
    if isinstance(source, Mapping):
        name = "speaker"
        fields = source
    else:
        name = source
        fields = read_json(source)

    if _is_outetts_profile(fields):
        _check_interface_version(fields, name)
        parse = _parse_outetts_profile
    else:
        check_format(fields, FORMAT, name, "a voice file")
        parse = _parse_voice_file

    try:
        voice = parse(fields)
        if voice.words and sum(word.frames for word in voice.words) != len(voice.frames):
            raise ValueError("its words do not add up to its codes")
    except KeyError as error:
        raise InputError(f"{name} is damaged: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{name} is damaged: {error}") from None
    return voice


def _array_to_lines(array: np.ndarray) -> list[str]:
    """A string for each row, which keeps the file short and readable."""
    return [" ".join(map(str, row)) for row in array]


def _array_from_lines(lines: list[str], dtype: type) -> np.ndarray:
    return np.array([line.split() for line in lines], dtype)


def _parse_voice_file(fields: Mapping[str, Any]) -> Voice:
    if "latents" in fields:
        frames = _array_from_lines(fields["latents"], np.float32).T
    else:
        frames = _array_from_lines(fields["codes"], np.int32).T
    embeddings = None
    if "embeddings" in fields:
        embeddings = _array_from_lines(fields["embeddings"], np.float32)
    words = tuple(_parse_word(**word) for word in fields["words"])
    return Voice(
        family=_validate_string(fields["family"]),
        frames=frames,
        text=_validate_string(fields["text"]),
        words=words,
        embeddings=embeddings,
    )


def _is_outetts_profile(fields: Any) -> bool:
    return isinstance(fields, Mapping) and "words" in fields and "format" not in fields


def _check_interface_version(profile: Mapping[str, Any], name: StrPath) -> None:
    version = profile.get("interface_version", 2)
    if version != OUTETTS_INTERFACE:
        raise InputError(
            f"{name} is an OuteTTS profile of interface_version {version!r:.20}; "
            f"OuteTTS 1.0 needs version {OUTETTS_INTERFACE}, so make it again from the clip"
        )


def _parse_outetts_profile(fields: Mapping[str, Any]) -> Voice:
    words: list[Word] = []
    frames: list[tuple[int, int]] = []
    for word in fields["words"]:
        frames.extend(zip(word["c1"], word["c2"], strict=True))  # its codes in the two codebooks
        all_features = word.get("features") or {}
        features = {name: all_features.get(name, 0) for name in WORD_FEATURES}
        words.append(_parse_word(word["word"], len(word["c1"]), word["duration"], **features))
    return Voice(
        family="outetts",
        frames=np.array(frames, np.int32),
        text=_validate_string(fields["text"]),
        words=tuple(words),
    )


def _parse_word(text: Any, frames: Any, seconds: Any, **features: Any) -> Word:
    if not 0 <= seconds < math.inf or frames < 0:
        raise ValueError(f"the word {text!r:.40} has a length of {seconds} s and {frames} frames")
    integer_features = {name: int(value) for name, value in features.items()}
    return Word(_validate_string(text), int(frames), float(seconds), **integer_features)


def _validate_string(value: Any) -> str:
    return str.encode(value).decode()  # refuses other types, and lone surrogates
