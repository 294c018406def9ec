"""Telling a bad take from a good one by its shape."""

import math
from dataclasses import dataclass

import numpy as np

from audex_jax.audio.clips import is_silent
from audex_jax.audio.resampling import Samples
from audex_jax.engine.jobs import StopReason
from audex_jax.text.splitting import spoken_size, without_markup

# Ordinary speech takes about 0.07 s a character. These bounds leave a factor of three or more.
MIN_SECONDS_PER_CHAR = 0.02
MAX_SECONDS_PER_CHAR = 0.25
SPARE_SECONDS = 3.0
STALL_SECONDS = 3.0
PAUSE_LEVEL = 0.01  # 40 dB below the loudest window
WINDOWS_PER_SECOND = 10


@dataclass(frozen=True)
class Take:
    """One attempt at one piece of a text."""

    piece: int
    index: int
    seconds: float
    stop_reason: StopReason
    flags: tuple[str, ...]
    cer: float | None = None  # if a judge heard it
    is_kept: bool = False
    score: float | None = None  # by `select`; higher is better

    @property
    def penalty(self) -> tuple[bool, float, int]:
        """The key that takes are sorted by. The least is kept, and of equals the first."""
        loss = math.inf if self.score is None else -self.score
        faults = len(self.flags) if self.seconds else len(self.flags) + 1
        return "silent" in self.flags, loss, faults


def shortest_seconds(text: str) -> float:
    """Return the least time in which `text` can be said."""
    return MIN_SECONDS_PER_CHAR * spoken_size(without_markup(text))


def longest_seconds(text: str) -> float:
    """Return the time beyond which speech of `text` has run on."""
    return SPARE_SECONDS + MAX_SECONDS_PER_CHAR * spoken_size(text)


def flags_of(
    audio: Samples, rate: int, text: str | None, stop_reason: StopReason
) -> tuple[str, ...]:
    """Return what looks wrong. With no `text` it is a sound, which may pause and be any length."""
    flags = []
    if is_silent(audio):
        flags.append("silent")
    if stop_reason.is_cut_off:
        flags.append("cut_off")
    if text is None:
        return tuple(flags)
    seconds = len(audio) / rate
    if seconds < shortest_seconds(text) and not stop_reason.is_cut_off:
        flags.append("instant_stop")
    if seconds > longest_seconds(text):
        flags.append("run_on")
    if "silent" not in flags and _longest_pause(audio, rate) >= STALL_SECONDS:
        flags.append("stall")
    return tuple(flags)


def _longest_pause(audio: Samples, rate: int) -> float:
    """Return the seconds of the longest run of quiet windows."""
    size = rate // WINDOWS_PER_SECOND
    levels = audio[: len(audio) // size * size].reshape(-1, size).std(axis=1)
    loud_windows = np.flatnonzero(levels > PAUSE_LEVEL * levels.max(initial=0))
    gaps = np.diff(loud_windows, prepend=-1, append=len(levels)) - 1
    return float(gaps.max()) / WINDOWS_PER_SECOND
