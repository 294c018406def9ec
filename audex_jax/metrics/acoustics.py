"""What can be measured of a clip by itself. The libraries are slow to import."""

import threading

import numpy as np
from cachetools import LRUCache, cached
from jaxtyping import Float

from audex_jax.audio.clips import is_silent
from audex_jax.audio.loudness import integrated_loudness
from audex_jax.audio.resampling import Samples, resample
from audex_jax.common.caching import content_digest, size_in_bytes

RATE = 16_000
LOWEST_HERTZ = 50
HIGHEST_HERTZ = 600
WORST_MOS = 1.0
F0_CACHE_BYTES = 2**16


def pitch(samples: Samples, rate: int) -> float | None:
    """Return the median F0 of the voiced frames, in hertz."""
    f0 = _voiced_f0(samples, rate)
    return float(np.median(f0)) if len(f0) else None


def pitch_spread(samples: Samples, rate: int) -> float | None:
    """Return the standard deviation of F0, in semitones."""
    f0 = _voiced_f0(samples, rate)
    return float(np.std(12 * np.log2(f0))) if len(f0) else None


def loudness(samples: Samples, rate: int) -> float | None:
    """Return the loudness in LUFS."""
    return None if is_silent(samples) else integrated_loudness(samples, rate)


def mos(samples: Samples, rate: int) -> float:
    """Return DNSMOS P.835's overall quality."""
    if is_silent(samples):  # which it would rate well above the worst
        return WORST_MOS
    resampled = resample(samples, rate, RATE)
    if not len(resampled):
        return WORST_MOS
    from speechmos import dnsmos

    return float(dnsmos.run(np.clip(resampled, -1, 1), RATE)["ovrl_mos"])


def _voiced_f0(samples: Samples, rate: int) -> Float[np.ndarray, " frames"]:
    return np.zeros(0) if is_silent(samples) else _track_f0(samples, rate)


@cached(  # since two metrics read each contour
    LRUCache(F0_CACHE_BYTES, getsizeof=size_in_bytes),
    key=lambda samples, rate: content_digest((samples, rate)),
    lock=threading.Lock(),
)
def _track_f0(samples: Samples, rate: int) -> Float[np.ndarray, " frames"]:
    import librosa

    f0, is_voiced, _ = librosa.pyin(
        resample(samples, rate, RATE),
        fmin=LOWEST_HERTZ,
        fmax=HIGHEST_HERTZ,
        sr=RATE,
        frame_length=1024,
    )
    return f0[is_voiced]
