"""Reading audio as people have it."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from audex_jax.audio.decoding import Limit, decode, too_long_error
from audex_jax.audio.levels import SILENCE, Levels, as_floats, check_signedness, is_clipped
from audex_jax.audio.resampling import Samples
from audex_jax.audio.spans import Span, parse_span
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, reading

# A dict is as in Hugging Face's datasets: `array` and `sampling_rate`, or `bytes`, or `path`.
# With `offset`, `duration` or `channel` it is a part of that recording.
Audio = StrPath | tuple[Any, int] | Mapping[str, Any]
Clip = tuple[Samples, int]

RATES = range(1_000, 768_001)
MAX_CHANNELS = 64
MAX_ENCODED_SECONDS = 100
SUFFIXES = (".m4a", ".aac", ".mp4", ".webm", ".opus", ".sph", ".flac", ".mp3", ".ogg", ".wav")


def describe(audio: Audio) -> str:
    """Return what a message calls `audio`: its path, if it has one."""
    path = audio.get("path") if isinstance(audio, Mapping) else audio
    return os.fspath(path) if isinstance(path, str | os.PathLike) else "the audio"


def is_audio(value: Any) -> bool:
    """Whether `value` has the form of one clip, rather than of a list of clips."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return np.isscalar(value[0]) != np.isscalar(value[1])  # samples, and their rate
    return isinstance(value, str | os.PathLike | Mapping) or _is_decoder(value)


def read_audio(audio: Any, max_seconds: float = math.inf) -> tuple[Samples, int]:
    """Return the audio's mono float32 samples, and their rate."""
    name = describe(audio)
    limit = Limit(max_seconds)
    samples, rate = _read_source(audio, name, limit)
    _check_rate(rate, name)
    if len(samples) > max_seconds * rate:
        raise too_long_error(name, len(samples) / rate, limit)
    return samples, rate


def read_clip(audio: Audio, max_seconds: float) -> tuple[Samples, int]:
    """Read audio as `read_audio` does, and refuse it if it is empty, silent or all clipped."""
    samples, rate = read_audio(audio, max_seconds)
    name = describe(audio)
    if not len(samples):
        raise InputError(f"{name} is empty")
    extent = f"its samples run from {samples.min():.3g} to {samples.max():.3g}"
    if is_silent(samples):
        raise InputError(f"{name} is silent: {extent}, and full scale is 1")
    if is_clipped(samples):
        raise InputError(
            f"{name} is mostly clipped, as when floats at 16-bit scale are written: {extent}. "
            "Scale them to floats from -1 to 1 before that"
        )
    return samples, rate


def is_silent(samples: Samples) -> bool:
    """Whether the clip is empty, or stays within `SILENCE` of a constant."""
    return not len(samples) or float(np.ptp(samples)) < 2 * SILENCE


def _is_decoder(value: Any) -> bool:
    """Whether `value` is the decoder that newer releases of `datasets` give in place of a dict."""
    return hasattr(value, "get_all_samples")


def _check_rate(rate: int, name: str) -> None:
    if rate not in RATES:
        raise InputError(f"{name} has a sample rate of {rate}, outside {RATES[0]} to {RATES[-1]}")


def _read_source(audio: Any, name: str, limit: Limit) -> tuple[Samples, int]:
    """Read the samples from an array, from bytes or from a file, whichever `audio` gives."""
    if isinstance(audio, tuple | list) and len(audio) == 2:
        values, rate = audio
        return _read_array(values, rate, name, Span())
    if _is_decoder(audio):
        audio = {"array": audio}

    fields = audio if isinstance(audio, Mapping) else {"path": audio}
    span = parse_span(fields)
    if _is_decoder(fields.get("array")):
        decoded = fields["array"].get_all_samples()  # its own "array" has the channels averaged
        return _read_array(decoded.data, decoded.sample_rate, name, span)
    if fields.get("array") is not None:
        return _read_array(fields["array"], fields.get("sampling_rate"), name, span)
    if isinstance(fields.get("bytes"), bytes | bytearray | memoryview):
        return decode(io.BytesIO(fields["bytes"]), name, span, limit)
    if isinstance(fields.get("path"), str | os.PathLike):
        path = Path(fields["path"]).expanduser()
        if not os.path.isfile(path):
            raise InputError(f"there is no audio file {path}")
        with reading(path), path.open("rb") as file:
            return decode(file, name, span, limit)
    raise InputError(
        "audio should be a path, (array, sample_rate), or a dict with array and sampling_rate "
        f"or with bytes, not {type(audio).__name__}"
    )


def _read_array(values: Any, rate: Any, name: str, span: Span) -> tuple[Samples, int]:
    """Validate a user's array and rate, and mix the span's channels down to one."""
    if np.isscalar(values):  # some libraries put the rate first
        values, rate = rate, values
    if not isinstance(rate, int | float | np.number) or not float(rate).is_integer():
        raise InputError(f"the sample rate should be a whole number, not {rate!r:.40}")
    rate = int(rate)
    _check_rate(rate, name)

    recording = _as_samples_by_channels(values)
    start = round(span.offset * rate)
    end = round(min(start + span.duration * rate, len(recording)))
    selected = span.select_channels(recording[start:end], name)
    if not span.is_filled_by(len(selected) / rate):
        raise span.unfilled_error(name, len(recording) / rate)

    levels = Levels(name, is_file=False)
    levels.add(selected)
    levels.check()
    check_signedness(selected, name)
    samples = as_floats(selected)
    if samples.shape[1] == 1:  # a mean would turn -0.0 into 0.0, and change the clip's digest
        return samples.ravel(), rate
    return samples.mean(axis=1, dtype=np.float32), rate


def _as_samples_by_channels(values: Any) -> Shaped[np.ndarray, "T C"]:
    """Return a user's numbers with a column for each channel, whichever way round they were."""
    try:
        samples = np.squeeze(np.asarray(values))
    except ValueError:
        raise InputError("the audio's channels differ in length") from None
    if samples.dtype.name == "bfloat16":
        samples = samples.astype(np.float32)
    if samples.dtype.kind not in "iuf":
        raise InputError(f"audio samples should be numbers, not {samples.dtype}")
    if samples.ndim < 2 or not samples.size:
        return samples.reshape(samples.size, 1)
    if samples.ndim > 2 or min(samples.shape) > MAX_CHANNELS:
        raise InputError(
            f"audio should be samples by channels, either way round, not {samples.shape}"
        )
    are_channels_first = len(samples) <= samples.shape[1]
    return samples.T if are_channels_first else samples
