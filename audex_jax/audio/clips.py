"""Reading audio as people have it."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
from jaxtyping import Float

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath

Samples = Float[np.ndarray, " samples"]
Audio = StrPath | tuple[Any, int]

RATES = range(1_000, 768_001)
MAX_CHANNELS, MAX_ENCODED_SECONDS = 64, 100
SILENCE = 1e-3  # a peak below -60 dB
SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")


def describe(audio: Audio) -> str:
    return os.fspath(audio) if isinstance(audio, str | os.PathLike) else "the audio"


def read_audio(audio: Audio, max_seconds: float = np.inf) -> tuple[Samples, int]:
    """Mono float32 samples and their rate, from a path or from `(array, sample_rate)`."""
    name = describe(audio)

    def check_length(count: int, rate: int) -> None:
        if count > max_seconds * rate:
            raise InputError(f"{name} lasts {count / rate:.1f} s; the limit is {max_seconds:g} s")

    if isinstance(audio, str | os.PathLike):
        samples, rate = _read_file(Path(audio).expanduser(), check_length)
    elif isinstance(audio, tuple | list) and len(audio) == 2:
        samples, rate = _read_array(*audio)
    else:
        raise InputError(
            f"audio should be a path or (array, sample_rate), not {type(audio).__name__}"
        )
    if rate not in RATES:
        raise InputError(f"{name} has a sample rate of {rate}, outside {RATES[0]} to {RATES[-1]}")
    check_length(len(samples), rate)
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are not finite")
    return samples.mean(axis=1, dtype=np.float32), rate


def read_clip(audio: Audio, max_seconds: float) -> tuple[Samples, int]:
    """A clip that must hold some sound."""
    samples, rate = read_audio(audio, max_seconds)
    if is_silent(samples):
        raise InputError(f"{describe(audio)} is {'silent' if len(samples) else 'empty'}")
    return samples, rate


def is_silent(samples: Samples) -> bool:
    return not len(samples) or float(np.ptp(samples)) < 2 * SILENCE


def decode_audio(data: bytes, name: str, max_samples: int) -> tuple[np.ndarray, int]:
    """A file's bytes as `(array, sample_rate)`. A few of them can unpack to gigabytes."""

    def check_size(file: soundfile.SoundFile) -> None:
        if file.frames * file.channels > max_samples:
            raise InputError(f"{name} has more than the limit of {max_samples:,} samples")

    return _read_stream(io.BytesIO(data), name, check_size)


def _read_file(path: Path, check_length: Callable[[int, int], None]) -> tuple[np.ndarray, int]:
    if not os.path.isfile(path):
        raise InputError(f"there is no audio file {path}")
    try:
        with path.open("rb") as stream:
            return _read_stream(
                stream, str(path), lambda file: check_length(file.frames, file.samplerate)
            )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_stream(
    stream: BinaryIO, name: str, check: Callable[[soundfile.SoundFile], None]
) -> tuple[np.ndarray, int]:
    try:
        with soundfile.SoundFile(stream) as file:
            check(file)
            return file.read(dtype="float32", always_2d=True), file.samplerate
    except InputError:
        raise
    except (soundfile.SoundFileError, TypeError, ValueError, MemoryError) as error:
        reason = getattr(error, "error_string", error)
        raise InputError(f"cannot read {name} as WAV, FLAC, OGG or MP3: {reason}") from None


def _read_array(values: Any, rate: Any) -> tuple[np.ndarray, int]:
    if np.isscalar(values):  # some libraries put the rate first
        values, rate = rate, values
    if not isinstance(rate, int | float | np.number) or not float(rate).is_integer():
        raise InputError(f"the sample rate should be a whole number, not {rate!r:.40}")
    try:
        samples = np.asarray(values)
    except ValueError:
        raise InputError("the audio's channels differ in length") from None
    if samples.dtype.kind in "iu":
        limits = np.iinfo(np.int16 if samples.dtype == np.int64 else samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        samples = (samples - (limits.min + half)) / half
    elif samples.dtype.kind != "f" and samples.dtype.name != "bfloat16":
        raise InputError(f"audio samples should be numbers, not {samples.dtype}")
    samples = np.squeeze(samples).astype(np.float32)
    if samples.ndim < 2 or not samples.size:
        return samples.reshape(-1, 1), int(rate)
    if samples.ndim > 2 or min(samples.shape) > MAX_CHANNELS:
        raise InputError(
            f"audio should be samples by channels, either way round, not {samples.shape}"
        )
    return (samples if len(samples) > samples.shape[1] else samples.T), int(rate)
