"""What can be measured of a clip by itself. The libraries are slow to import."""

import numpy as np
from jaxtyping import Float

from audex_jax.audio.clips import Samples, is_silent
from audex_jax.audio.loudness import integrated_loudness
from audex_jax.audio.resampling import resample
from audex_jax.common.caching import BoundedCache, content_digest

RATE, LOWEST_HERTZ, HIGHEST_HERTZ = 16_000, 50, 600
WORST_MOS = 1.0

_contours: BoundedCache[np.ndarray] = BoundedCache(2**16)  # two metrics read each


def pitch(samples: Samples, rate: int) -> float | None:
    """The median F0 of the voiced frames, in hertz."""
    return float(np.median(f0)) if len(f0 := _voiced_f0(samples, rate)) else None


def pitch_spread(samples: Samples, rate: int) -> float | None:
    """The standard deviation of F0, in semitones."""
    return float(np.std(12 * np.log2(f0))) if len(f0 := _voiced_f0(samples, rate)) else None


def loudness(samples: Samples, rate: int) -> float | None:
    return None if is_silent(samples) else integrated_loudness(samples, rate)


def mos(samples: Samples, rate: int) -> float:
    """DNSMOS P.835's overall quality. It would rate silence well above the worst."""
    if is_silent(samples) or not len(heard := resample(samples, rate, RATE)):
        return WORST_MOS
    from speechmos import dnsmos

    return float(dnsmos.run(np.clip(heard, -1, 1), RATE)["ovrl_mos"])


def _voiced_f0(samples: Samples, rate: int) -> Float[np.ndarray, " frames"]:
    def track() -> Float[np.ndarray, " frames"]:
        import librosa

        f0, is_voiced, _ = librosa.pyin(
            resample(samples, rate, RATE),
            fmin=LOWEST_HERTZ,
            fmax=HIGHEST_HERTZ,
            sr=RATE,
            frame_length=1024,
        )
        return f0[is_voiced]

    if is_silent(samples):
        return np.zeros(0)
    return _contours.get(content_digest((samples, rate)), track)
