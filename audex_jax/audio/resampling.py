"""Changing a clip's sample rate."""

import math
from typing import Literal

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

Samples = Float[np.ndarray, " samples"]

ZERO_CROSSINGS, ROLL_OFF, BLOCK = 6, 0.99, 2**16


def resample(
    samples: Samples, rate: int, new_rate: int, method: Literal["soxr", "sinc"] = "soxr"
) -> Samples:
    """A codec's input takes `sinc`, as its authors do: the better filter would give other codes."""
    if rate == new_rate:
        return samples
    if method == "sinc":
        return _windowed_sinc(samples, rate, new_rate)
    import soxr

    return soxr.resample(samples, rate, new_rate)


def _windowed_sinc(samples: Samples, rate: int, new_rate: int) -> Samples:
    """A Hann-windowed sinc filter, equal to torchaudio's `resample` with its defaults."""
    old, new = (each // math.gcd(rate, new_rate) for each in (rate, new_rate))
    cutoff = ROLL_OFF * min(old, new) / old
    reach = math.ceil(ZERO_CROSSINGS / cutoff)
    offsets = np.arange(-reach, reach + 2)
    # An output sample falls at one of `new` fractions of the way between two inputs.
    u = np.clip(cutoff * (offsets - np.arange(new)[:, None] / new), -ZERO_CROSSINGS, ZERO_CROSSINGS)
    taps = cutoff * np.sinc(u) * np.cos(np.pi * u / (2 * ZERO_CROSSINGS)) ** 2

    around = sliding_window_view(np.pad(samples, (reach, reach + 1)), len(offsets))
    out = np.empty(-(-len(samples) * new // old), np.float32)
    for start in range(0, len(out), BLOCK):
        before, fraction = np.divmod(np.arange(start, min(start + BLOCK, len(out))) * old, new)
        out[start : start + BLOCK] = np.sum(around[before] * taps[fraction], axis=1)
    return out
