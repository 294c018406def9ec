"""The scale of samples, and refusing audio whose levels show that it is not what was meant."""

import math

import numpy as np
from jaxtyping import Float, Shaped

from audex_jax.common.errors import InputError

SILENCE = 1e-3  # a peak below -60 dB
# 24 dB over full scale. Even a wild take overshoots by less, and a wrong scale by more.
MAX_PEAK = 16.0
# Where silence lies in unsigned audio: in floats from 0 to 1, and in integers of 8 to 32 bits.
UNSIGNED_MIDPOINTS = (0.5, 2**7, 2**15, 2**23, 2**31)
MIDPOINT_TOLERANCE = 0.4  # speech is lopsided, so stretching it to fill a range moves its mean
MAX_OUTER_SHARE = 0.85  # of samples past half of full scale; the loudest sine has 0.67
CLIPPED_LEVEL = 0.8  # the median magnitude of the loudest sine is 0.71
# The least energy of the channels' sum, as a share of their own. Unrelated channels have 1, equal
# ones more, and a channel with an inverted copy at half its level has this much.
MIN_SUM_ENERGY = 0.2


def as_floats(samples: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Return float32 samples, with the range of an integer type scaled to -1 to 1."""
    if samples.dtype.kind in "iu":
        midpoint, full_scale = _scale_of(samples.dtype)
        samples = (samples - midpoint) / full_scale
    return samples.astype(np.float32)


def within_max_peak(samples: Float[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    """Return a model's own take cut to `MAX_PEAK`, so that a wild one is scored, not refused."""
    return np.clip(samples, -MAX_PEAK, MAX_PEAK)


def _scale_of(dtype: np.dtype) -> tuple[float, float]:
    """Return the value of silence in this type, and how far from it full scale lies."""
    if dtype.kind not in "iu":
        return 0.0, 1.0
    # No audio has 64 bits. That is the type that NumPy gives to a list of 16-bit samples.
    limits = np.iinfo(np.int16 if dtype == np.int64 else dtype)
    full_scale = (limits.max - limits.min + 1) / 2
    return limits.min + full_scale, full_scale


class Levels:
    """Running measures of a clip's samples as they are stored, taken a block at a time."""

    def __init__(self, name: str, *, is_file: bool) -> None:
        self._name = name
        self._is_file = is_file
        self._dtype = np.dtype(np.float32)
        self._count = 0
        self._low = math.inf
        self._high = -math.inf
        self._total = 0.0
        self._used_bits = 0
        self._channels_energy = 0.0
        self._sum_energy = 0.0

    def add(self, values: Shaped[np.ndarray, "T C"]) -> None:
        """Measure a block, and raise an `InputError` if it is not finite as float32."""
        if not values.size:
            return
        low = float(values.min())
        high = float(values.max())
        if not max(-low, high) <= float(np.finfo(np.float32).max):  # which NaN is not
            raise InputError(f"{self._name} has samples that are not finite")
        self._dtype = values.dtype
        self._count += values.size
        self._low = min(self._low, low)
        self._high = max(self._high, high)
        self._total += float(values.sum(dtype=np.float64))
        if self._is_32_bit:
            self._used_bits |= int(np.bitwise_or.reduce(values, axis=None))
        if values.shape[1] > 1:
            variances = [channel.var(dtype=np.float64) for channel in values.T]
            self._channels_energy += len(values) * float(sum(variances))
            self._sum_energy += len(values) * float(values.sum(axis=1, dtype=np.float64).var())

    def check(self) -> None:
        """Raise an `InputError` if the mean of the channels' `as_floats` would not be the sound."""
        if not self._count or self._low == self._high:
            return
        if fault := self._find_scale_fault():
            raise InputError(
                f"{self._name} has {self._dtype.name} samples "
                f"from {self._low:.7g} to {self._high:.7g}, {fault}"
            )
        if not self._is_silent and self._sum_energy < MIN_SUM_ENERGY * self._channels_energy:
            raise InputError(
                f"the channels of {self._name} cancel when they are averaged, as one is inverted; "
                "make it mono from one of them, or choose one as its `channel`"
            )

    @property
    def _is_32_bit(self) -> bool:
        return self._dtype.kind == "i" and self._dtype.itemsize == 4

    @property
    def _is_silent(self) -> bool:
        _, full_scale = _scale_of(self._dtype)
        return self._high - self._low < 2 * SILENCE * full_scale

    def _find_scale_fault(self) -> str | None:
        """Return what is wrong with the samples' range and how to mend it, if anything is."""
        if self._is_file and self._dtype == np.int16:  # as any take is stored, however it failed
            return None
        midpoint, full_scale = _scale_of(self._dtype)
        peak = max(midpoint - self._low, self._high - midpoint)
        advice = "scale them to floats from -1 to 1"
        centre = self._find_unsigned_midpoint()
        if centre not in (None, midpoint):
            return f"centred on {centre} as unsigned audio is; subtract that, and {advice}"
        if peak > MAX_PEAK * full_scale:
            return f"far past the full scale of {full_scale:g}; {advice}"
        if self._is_32_bit and (bits := self._find_narrower_width(peak)):
            return f"which look like {bits}-bit values, or else are barely audible; {advice}"
        return None

    def _find_unsigned_midpoint(self) -> float | None:
        """Return the midpoint of the unsigned range that the samples swing about, if they do."""
        mean = self._total / self._count
        for midpoint in UNSIGNED_MIDPOINTS:
            is_within = self._low >= 0 and self._high <= 2 * midpoint
            is_centred = math.isclose(mean, midpoint, rel_tol=MIDPOINT_TOLERANCE)
            if is_within and is_centred:
                return midpoint
        return None

    def _find_narrower_width(self, peak: float) -> int | None:
        """Return the width, 16 or 24 bits, of values that were not scaled to their 32-bit type."""
        is_scaled_from_16_bits = self._used_bits % 2**16 == 0
        if is_scaled_from_16_bits or peak > 2**23:
            return None
        # FFmpeg gives a 24-bit file's samples in the upper three bytes.
        is_scaled_from_24_bits = self._used_bits % 2**8 == 0
        if is_scaled_from_24_bits:
            return None if self._is_silent else 16
        return 16 if peak <= 2**15 else 24


def check_signedness(values: Shaped[np.ndarray, "T C"], name: str) -> None:
    """Refuse integers that crowd at the ends of their range, as those of the wrong sign do.

    This is for arrays. A file says whether it is signed, and may hold a take that is only noise.
    """
    if values.dtype.kind not in "iu" or not values.size or values.min() == values.max():
        return
    outer_share = np.mean(np.abs(as_floats(values)) > 0.5)
    if outer_share > MAX_OUTER_SHARE:
        raise InputError(
            f"{name} has {values.dtype.name} samples from {values.min()} to {values.max()}, "
            "mostly at the ends of that type's range, so they are clipped, or signed and unsigned "
            "were mixed up; give floats from -1 to 1"
        )


def is_clipped(samples: Float[np.ndarray, " T"]) -> bool:
    """Whether most of the sound is near full scale or past it, as at a wrong scale it would be."""
    audible = np.abs(samples[np.abs(samples) > SILENCE])
    swings = len(audible) > 0 and samples.min() < 0 < samples.max()
    return bool(swings and np.median(audible) > CLIPPED_LEVEL)
