"""Telling a bad take from a good one by its shape."""

import math
from dataclasses import dataclass

import numpy as np

from audex_jax.audio.clips import Samples, is_silent
from audex_jax.engine.jobs import StopReason
from audex_jax.text.splitting import spoken_size, without_markup

# Ordinary speech takes about 0.07 s a character. These bounds leave a factor of three or more.
FASTEST, SLOWEST, SPARE_SECONDS = 0.02, 0.25, 3.0
STALL_SECONDS, QUIET_SHARE, WINDOWS_A_SECOND = 3.0, 0.01, 10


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
    def demerit(self) -> tuple[bool, float, int]:
        """The least is kept, and of equals the first."""
        loss = math.inf if self.score is None else -self.score
        return "silent" in self.flags, loss, len(self.flags) + (not self.seconds)


def flags_of(
    audio: Samples, rate: int, text: str | None, stop_reason: StopReason
) -> tuple[str, ...]:
    """What looks wrong. With no `text` it is a sound, which may pause and be of any length."""
    seconds, silent = len(audio) / rate, is_silent(audio)
    found = {"silent": silent, "cut_off": stop_reason.is_cut_off}
    if text is not None:
        said = spoken_size(without_markup(text))
        found["instant_stop"] = not stop_reason.is_cut_off and seconds < FASTEST * said
        found["run_on"] = seconds > SPARE_SECONDS + SLOWEST * spoken_size(text)
        found["stall"] = not silent and _longest_pause(audio, rate) >= STALL_SECONDS
    return tuple(flag for flag, is_so in found.items() if is_so)


def _longest_pause(audio: Samples, rate: int) -> float:
    """In seconds. A pause is 40 dB below the loudest tenth of a second."""
    size = rate // WINDOWS_A_SECOND
    levels = audio[: len(audio) // size * size].reshape(-1, size).std(axis=1)
    loud = np.flatnonzero(levels > QUIET_SHARE * levels.max(initial=0))
    return float(np.diff(loud, prepend=-1, append=len(levels)).max() - 1) / WINDOWS_A_SECOND
