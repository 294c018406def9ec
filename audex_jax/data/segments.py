"""The part of a recording that a row's times and channel select."""

import math
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np

from audex_jax.audio.clips import Audio, read_audio
from audex_jax.common.errors import InputError
from audex_jax.data.columns import match_columns, name_values
from audex_jax.data.fields import has_samples

# Such as 62.5, 1:02.5 or 00:01:02,500. A lone 1,500 could be two numbers.
TIME = re.compile(
    r"(?![1-9]\d*,\d{3}$)(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):)?"
    r"(?P<seconds>-?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)(?: ?s)?",
    re.IGNORECASE,
)
SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
CUT_TOLERANCE = 0.1  # seconds by which a clip that was cut beforehand may differ from its times


def select_part(audio: Any, fields: Mapping[str, Any], prefix: str = "") -> Audio:
    """The part of `audio` that a row's `fields`, or its own, select.

    With the `prefix` `ref_`, the row's fields are those of its reference clip.
    """
    span = get_span(fields, prefix)
    if isinstance(audio, dict):
        columns = match_columns(tuple(map(str, audio)))
        inner_span = get_span(name_values(columns, audio.values()))
        if span and inner_span and span != inner_span:
            raise InputError("both the row and its audio select a part; keep one of the two")
        span = inner_span or span
        audio = {key: value for key, value in audio.items() if key not in ("start", "end")}
    if span is None:
        return audio
    if isinstance(audio, str | os.PathLike):
        return {"path": audio, **span}

    clip = _as_dict(audio)
    if has_samples(clip) and _is_cut_already(clip, span):
        span = {"channel": span.get("channel")}
    return clip | span


def get_span(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any] | None:
    """The `offset`, `duration` and `channel` that `read_audio` takes, or None if there are none."""
    start, duration = _get_times(fields, prefix)
    channel = _parse_channel(fields.get(f"{prefix}channel"))
    if start is None and channel is None:
        return None
    span: dict[str, Any] = {}
    if start or (start == 0 and fields.get("offset")):  # as a stored corpus's digest has a "0"
        span["offset"] = start
    if duration:
        span["duration"] = duration
    if channel is not None:
        span["channel"] = channel
    return span


def _get_times(fields: Mapping[str, Any], prefix: str) -> tuple[float | None, float | None]:
    """A row's start, which is None if it has no times, and its duration from there.

    A `duration` alone selects nothing, since it usually states the whole file's length.
    """
    start = get_seconds(fields, f"{prefix}start")
    offset = get_seconds(fields, f"{prefix}offset")
    end = get_seconds(fields, f"{prefix}end")
    if start is None:
        start = offset
    elif offset not in (None, start):
        raise InputError("the row has both a start and an offset; rename the one that is not meant")
    has_both_columns = all(_has_column(fields, f"{prefix}{name}") for name in ("start", "end"))
    if has_both_columns and (start is None) != (end is None):
        raise InputError("the row has only one of start and end; an end of -1 is the file's")

    if start is None:
        _refuse_unread_time(fields.get(f"{prefix}unread_start"), "start")
        if end is None:
            return None, None
        start = 0.0
    if end is None:
        duration = get_seconds(fields, f"{prefix}duration")
        if duration is None:
            _refuse_unread_time(fields.get(f"{prefix}unread_end"), "end")
        return start, duration
    if end == -1:  # which is Kaldi's way to say "to the end"
        return start, None
    if end <= start:
        raise InputError(f"the span ends at {end:g} s, which is not after its start")
    return start, end - start


def get_seconds(fields: Mapping[str, Any], name: str) -> float | None:
    """The time of this `name` in seconds, whichever unit its column has."""
    for unit, per_second in (("", 1), ("_ms", 1000)):
        value = fields.get(f"{name}{unit}")
        if not _is_missing(value):
            return _parse_time(value, name) / per_second
    if not _is_missing(fields.get(f"{name}_samples")):
        raise InputError(f"the {name} is in samples or frames of an unknown rate; give seconds")
    return None


def _refuse_unread_time(value: Any, name: str) -> None:
    """Ask about a column whose name and value suggest a time, or a pair of them."""
    times = value if isinstance(value, list | tuple) and len(value) == 2 else [value]
    is_date = isinstance(value, Real | str) and re.match(r"\d{9}", str(value))  # since 1970
    if not is_date and all(TIME.fullmatch(str(time)) for time in times):
        raise InputError(
            f"is {value!r:.40} the row's {name} in its audio? If so, give it in seconds as the "
            f"column {name}; if not, remove its column"
        )


def _has_column(fields: Mapping[str, Any], name: str) -> bool:
    return name in fields or f"{name}_ms" in fields


def _is_missing(value: Any) -> bool:
    if isinstance(value, list | np.ndarray):  # such as the time of each word
        return True
    if isinstance(value, Real):
        return value != value  # NaN, as data frames write it
    return value is None or str(value).strip().lower() in ("", "nan", "none", "null", "na", "n/a")


def _parse_time(value: Any, name: str) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if match := TIME.fullmatch(str(value).strip()):
        minutes = 60 * float(match["hours"] or 0) + float(match["minutes"] or 0)
        seconds = 60 * minutes + float(match["seconds"].replace(",", "."))
        if math.isfinite(seconds):
            return seconds
    raise InputError(f"the {name} should be a time such as 62.5 or 1:02.5, not {value!r:.40}")


def _parse_channel(value: Any) -> int | list[Any] | None:
    """A channel's index from 0, or several. A name, such as a broadcaster's, selects none."""
    if isinstance(value, list):
        return value or None
    label = str(value).strip().lower().removesuffix(".0")
    if re.fullmatch(r"\d{1,4}", label):
        return int(label)
    if re.fullmatch(r"(c|ch|chan|channel)[ _-]?\d+|[\d\W]*\d[\d\W]*", label):
        raise InputError(f"the channel should be a number from 0, left or right, not {value!r:.40}")
    return SIDES.get(label)


def _as_dict(audio: Any) -> dict[str, Any]:
    if isinstance(audio, Mapping):
        return dict(audio)
    if isinstance(audio, tuple | list):
        samples, rate = audio
        return {"array": samples, "sampling_rate": rate}
    return {"array": audio}  # a decoder of `datasets`


def _is_cut_already(clip: dict[str, Any], span: dict[str, Any]) -> bool:
    """Whether a row's own samples last just as long as its span.

    Datasets such as GigaSpeech hold each segment apart, with its times in the original recording.
    """
    if "duration" not in span:
        return False
    whole = {key: clip.get(key) for key in ("bytes", "array", "sampling_rate")}
    samples, rate = read_audio(whole | {"channel": span.get("channel")})
    return abs(len(samples) / rate - span["duration"]) <= CUT_TOLERANCE
