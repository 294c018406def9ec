"""Reading audio as people have it."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from audex_jax.audio.decoding import Limit, Span, as_floats, decode, too_long_error
from audex_jax.audio.resampling import Samples
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, reading

# A dict is as in Hugging Face's datasets: `array` and `sampling_rate`, or `bytes`, or `path`.
Audio = StrPath | tuple[Any, int] | Mapping[str, Any]
Clip = tuple[Samples, int]

RATES = range(1_000, 768_001)
MAX_CHANNELS = 64
MAX_ENCODED_SECONDS = 100
MAX_OFFSET_SECONDS = 1e7
SILENCE = 1e-3  # a peak below -60 dB
SUFFIXES = (".m4a", ".aac", ".mp4", ".webm", ".opus", ".sph", ".flac", ".mp3", ".ogg", ".wav")


def describe(audio: Audio) -> str:
    """Return what a message calls `audio`: its path, if it has one."""
    path = audio.get("path") if isinstance(audio, Mapping) else audio
    return os.fspath(path) if isinstance(path, str | os.PathLike) else "the audio"


def is_audio(value: Any) -> bool:
    """Whether `value` has the form of one clip, rather than of a list of clips."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return np.isscalar(value[0]) != np.isscalar(value[1])  # samples, and their rate
    return isinstance(value, str | os.PathLike | Mapping) or hasattr(value, "get_all_samples")


def read_audio(audio: Any, max_seconds: float = math.inf) -> tuple[Samples, int]:
    """Return the audio's mono float32 samples, and their rate."""
    name = describe(audio)
    limit = Limit(max_seconds)
    samples, rate = _read_source(audio, name, limit)
    if rate not in RATES:
        raise InputError(f"{name} has a sample rate of {rate}, outside {RATES[0]} to {RATES[-1]}")
    if len(samples) > max_seconds * rate:
        raise too_long_error(name, len(samples) / rate, limit)
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are not finite")
    return samples, rate


def read_clip(audio: Audio, max_seconds: float) -> tuple[Samples, int]:
    """Read audio as `read_audio` does, and refuse it if it is empty or silent."""
    samples, rate = read_audio(audio, max_seconds)
    if is_silent(samples):
        raise InputError(f"{describe(audio)} is {'silent' if len(samples) else 'empty'}")
    return samples, rate


def is_silent(samples: Samples) -> bool:
    """Whether the clip is empty, or stays within `SILENCE` of a constant."""
    return not len(samples) or float(np.ptp(samples)) < 2 * SILENCE


def _read_source(audio: Any, name: str, limit: Limit) -> tuple[Samples, int]:
    """Read the samples from an array, from bytes or from a file, whichever `audio` gives."""
    if hasattr(audio, "get_all_samples"):  # the decoder that newer `datasets` give for a dict
        audio = {key: audio[key] for key in ("array", "sampling_rate")}
    if isinstance(audio, tuple | list) and len(audio) == 2:
        return _read_array(*audio)

    fields = audio if isinstance(audio, Mapping) else {"path": audio}
    if fields.get("array") is not None:
        return _read_array(fields["array"], fields.get("sampling_rate"))
    if isinstance(fields.get("bytes"), bytes | bytearray | memoryview):
        return decode(io.BytesIO(fields["bytes"]), name, _read_span(fields), limit)
    if isinstance(fields.get("path"), str | os.PathLike):
        path = Path(fields["path"]).expanduser()
        if not os.path.isfile(path):
            raise InputError(f"there is no audio file {path}")
        with reading(path), path.open("rb") as file:
            return decode(file, name, _read_span(fields), limit)
    raise InputError(
        "audio should be a path, (array, sample_rate), or a dict with array and sampling_rate "
        f"or with bytes, not {type(audio).__name__}"
    )


def _read_span(fields: Mapping[str, Any]) -> Span:
    span = Span(**{name: fields[name] for name in Span._fields if fields.get(name) is not None})
    times = (span.offset, span.duration)
    are_seconds = all(isinstance(time, int | float) and time >= 0 for time in times)
    if not are_seconds or span.offset > MAX_OFFSET_SECONDS:
        raise InputError(f"offset and duration should be seconds from 0, not {times!r:.60}")
    return span


def _read_array(values: Any, rate: Any) -> tuple[np.ndarray, int]:
    """Validate a user's array and rate, and mix the channels down to one."""
    if np.isscalar(values):  # some libraries put the rate first
        values, rate = rate, values
    if not isinstance(rate, int | float | np.number) or not float(rate).is_integer():
        raise InputError(f"the sample rate should be a whole number, not {rate!r:.40}")
    try:
        samples = np.asarray(values)
    except ValueError:
        raise InputError("the audio's channels differ in length") from None
    if samples.dtype.kind not in "iuf" and samples.dtype.name != "bfloat16":
        raise InputError(f"audio samples should be numbers, not {samples.dtype}")
    samples = as_floats(np.squeeze(samples))
    if samples.ndim < 2 or not samples.size:
        return samples.ravel(), int(rate)
    if samples.ndim > 2 or min(samples.shape) > MAX_CHANNELS:
        raise InputError(
            f"audio should be samples by channels, either way round, not {samples.shape}"
        )
    if len(samples) <= samples.shape[1]:  # the channels come first
        samples = samples.T
    return samples.mean(axis=1, dtype=np.float32), int(rate)
