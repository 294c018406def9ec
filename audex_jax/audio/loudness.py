"""Levelling and fading a whole clip."""

import numpy as np

from audex_jax.audio.clips import Samples

TARGET_LUFS, PEAK_DB, METER_SECONDS, FADE_SECONDS = -18.0, -1.0, 0.4, 0.015


def integrated_loudness(samples: Samples, rate: int) -> float:
    """In LUFS, by ITU-R BS.1770."""
    import pyloudnorm  # slow to import

    measured = np.pad(samples, (0, max(int(METER_SECONDS * rate) - len(samples), 0)))
    return pyloudnorm.Meter(rate).integrated_loudness(measured)


def levelled(samples: Samples, rate: int) -> Samples:
    """At -18 LUFS, or lower if the peak would pass -1 dB. Silence stays as it is."""
    if not np.isfinite(loudness := integrated_loudness(samples, rate)):
        return samples
    gain = min(10 ** ((TARGET_LUFS - loudness) / 20), 10 ** (PEAK_DB / 20) / np.abs(samples).max())
    return (samples * gain).astype(np.float32)


def faded(samples: Samples, rate: int) -> Samples:
    length = min(int(FADE_SECONDS * rate), len(samples) // 2)
    ramp = np.linspace(0, 1, length, dtype=np.float32)
    level = np.ones(len(samples) - 2 * length, np.float32)
    return samples * np.concatenate([ramp, level, ramp[::-1]])
