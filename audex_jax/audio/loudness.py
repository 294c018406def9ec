"""Levelling and fading a whole clip."""

import numpy as np

from audex_jax.audio.resampling import Samples

TARGET_LUFS = -18.0
PEAK_DB = -1.0
METER_SECONDS = 0.4  # the shortest clip that the meter takes
FADE_SECONDS = 0.015


def integrated_loudness(samples: Samples, rate: int) -> float:
    """Return the loudness in LUFS, by ITU-R BS.1770."""
    import pyloudnorm  # slow to import

    padded = np.pad(samples, (0, max(int(METER_SECONDS * rate) - len(samples), 0)))
    return pyloudnorm.Meter(rate).integrated_loudness(padded)


def levelled(samples: Samples, rate: int) -> Samples:
    """Scale the clip to -18 LUFS, or lower if its peak would pass -1 dB. Silence is left alone."""
    loudness = integrated_loudness(samples, rate)
    if not np.isfinite(loudness):
        return samples
    target_gain = 10 ** ((TARGET_LUFS - loudness) / 20)
    max_gain = 10 ** (PEAK_DB / 20) / np.abs(samples).max()
    return (samples * min(target_gain, max_gain)).astype(np.float32)


def faded(samples: Samples, rate: int) -> Samples:
    """Fade the clip in and out, so that it does not click."""
    length = min(int(FADE_SECONDS * rate), len(samples) // 2)
    ramp = np.linspace(0, 1, length, dtype=np.float32)
    level = np.ones(len(samples) - 2 * length, np.float32)
    return samples * np.concatenate([ramp, level, ramp[::-1]])
