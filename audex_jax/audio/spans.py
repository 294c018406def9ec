"""The part of a recording that a clip stands for: a stretch of time, and some channels."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from audex_jax.common.errors import InputError

MAX_OFFSET_SECONDS = 1e7
# Manifests round their times, often to a tenth of a second, and a duration that was read from a
# lossy file's header includes about as much padding. A word that is cut off takes longer than this.
MAX_OVERSHOOT_SECONDS = 0.15


class Span(NamedTuple):
    """A part of a recording, in seconds."""

    offset: float = 0.0
    duration: float = math.inf
    channels: tuple[int, ...] | None = None  # None is all of them

    def select_channels(
        self, values: Shaped[np.ndarray, "T C"], name: str
    ) -> Shaped[np.ndarray, "T selected"]:
        """Return the span's channels of the recording called `name`."""
        if self.channels is None:
            return values
        count = values.shape[1]
        if max(self.channels) >= count:
            raise InputError(
                f"{name} has no channel {max(self.channels)}: it has {count}, numbered from 0"
            )
        return values[:, list(self.channels)]

    def is_filled_by(self, seconds: float) -> bool:
        """Whether this much audio, read from the span's start, can be all of it."""
        if math.isinf(self.duration):
            return seconds > 0 or self.offset == 0
        return seconds > 0 and seconds >= self.duration - MAX_OVERSHOOT_SECONDS

    def unfilled_error(self, name: str, length: float) -> InputError:
        """Return the reason why a recording of `length` seconds did not fill the span."""
        end = self.offset + self.duration
        if self.offset >= length:
            fault = f"starts at {_format_seconds(self.offset)}"
        elif math.isfinite(end) and end > length:
            fault = f"ends at {_format_seconds(end)}"
        else:
            return InputError(f"no audio can be read from {name} in the span at {self.offset:g} s")
        return InputError(f"the span {fault}, but {name} lasts {_format_seconds(length)}")


def parse_span(fields: Mapping[str, Any]) -> Span:
    """Return the span that an audio dict's `offset`, `duration` and `channel` give."""
    if fields.get("start") is not None or fields.get("end") is not None:
        raise InputError("an audio dict takes its times as offset and duration, not start and end")
    offset = _parse_seconds(fields, "offset", default=0.0)
    duration = _parse_seconds(fields, "duration", default=math.inf)
    if offset > MAX_OFFSET_SECONDS:
        raise InputError(f"an offset of {offset:g} s is past the end of any recording")
    if duration == 0:
        raise InputError(f"the span at {_format_seconds(offset)} is empty: its duration is 0")
    return Span(offset, duration, _parse_channels(fields.get("channel")))


def _parse_seconds(fields: Mapping[str, Any], key: str, default: float) -> float:
    value = fields.get(key)
    if value is None:
        return default
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not value >= 0:  # which NaN is not
        raise InputError(f"{key} should be seconds from 0, not {value!r:.40}")
    try:
        return float(value)
    except OverflowError:
        raise InputError(f"{key} is too large: {value!r:.40}") from None


def _parse_channels(channel: Any) -> tuple[int, ...] | None:
    if channel is None:
        return None
    value = channel.tolist() if isinstance(channel, np.ndarray) else channel
    indices = value if isinstance(value, list | tuple) else [value]
    if not indices or not all(map(_is_index, indices)):
        raise InputError(
            f"channel should be an index from 0, or a list of them, not {channel!r:.40}"
        )
    return tuple(map(int, indices))


def _is_index(value: Any) -> bool:
    if isinstance(value, float | np.floating):  # as in a table whose column has gaps
        return bool(value >= 0 and value.is_integer())
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _format_seconds(seconds: float) -> str:
    return f"{round(seconds, 3):.12g} s"
