"""Whisper's log-mel features."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from modeling.ops.matmul import EXACT

SAMPLE_RATE, WINDOW, HOP = 16_000, 400, 160

# Slaney's mel scale is linear up to the knee and logarithmic above it.
KNEE_HZ, KNEE_MEL, MELS_PER_LOG = 1_000.0, 15.0, 27 / np.log(6.4)


def mel_filters(window: int, bands: int, sample_rate: int) -> Float[np.ndarray, "bands bins"]:
    """Triangles of equal area, from zero to half the sample rate."""
    mels = np.linspace(0, KNEE_MEL + MELS_PER_LOG * np.log(sample_rate / 2 / KNEE_HZ), bands + 2)
    edges = KNEE_HZ * np.where(
        mels < KNEE_MEL, mels / KNEE_MEL, np.exp((mels - KNEE_MEL) / MELS_PER_LOG)
    )
    hertz = np.fft.rfftfreq(window, 1 / sample_rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(hertz, at, (0, 2 / (at[2] - at[0]), 0)) for at in corners]
    return np.array(triangles, np.float32)


def log_mel(audio: Float[Array, "B samples"], bands: int) -> Float[Array, "B frames bands"]:
    padded = jnp.pad(audio, ((0, 0), (WINDOW // 2, WINDOW // 2)), mode="reflect")
    at = HOP * jnp.arange(audio.shape[1] // HOP)[:, None] + jnp.arange(WINDOW)
    power = jnp.abs(jnp.fft.rfft(padded[:, at] * np.hanning(WINDOW + 1)[:-1])) ** 2
    mel = jnp.matmul(power, mel_filters(WINDOW, bands, SAMPLE_RATE).T, precision=EXACT)
    level = jnp.log10(jnp.maximum(mel, 1e-10))
    return (jnp.maximum(level, level.max(axis=(1, 2), keepdims=True) - 8) + 4) / 4
