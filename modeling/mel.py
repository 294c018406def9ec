"""Whisper's log-mel features."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from modeling.ops.matmul import EXACT

SAMPLE_RATE = 16_000
WINDOW = 400
HOP = 160

# Slaney's mel scale is linear up to the knee and logarithmic above it.
KNEE_HZ = 1_000.0
KNEE_MEL = 15.0
MELS_PER_LOG = 27 / np.log(6.4)


def mel_filters(window: int, bands: int, sample_rate: int) -> Float[np.ndarray, "bands bins"]:
    """Triangular filters of equal area, from zero to half the sample rate."""
    mels = np.linspace(0, KNEE_MEL + MELS_PER_LOG * np.log(sample_rate / 2 / KNEE_HZ), bands + 2)
    edges = KNEE_HZ * np.where(
        mels < KNEE_MEL, mels / KNEE_MEL, np.exp((mels - KNEE_MEL) / MELS_PER_LOG)
    )
    hertz = np.fft.rfftfreq(window, 1 / sample_rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [
        np.interp(hertz, (low, centre, high), (0, 2 / (high - low), 0))
        for low, centre, high in corners
    ]
    return np.array(triangles, np.float32)


def log_mel(audio: Float[Array, "B samples"], bands: int) -> Float[Array, "B frames bands"]:
    """The log-mel spectrogram, clipped and scaled as Whisper expects it."""
    padded = jnp.pad(audio, ((0, 0), (WINDOW // 2, WINDOW // 2)), mode="reflect")
    frame_indices = HOP * jnp.arange(audio.shape[1] // HOP)[:, None] + jnp.arange(WINDOW)
    frames = padded[:, frame_indices] * np.hanning(WINDOW + 1)[:-1]
    power = jnp.abs(jnp.fft.rfft(frames)) ** 2
    mel = jnp.matmul(power, mel_filters(WINDOW, bands, SAMPLE_RATE).T, precision=EXACT)
    level = jnp.log10(jnp.maximum(mel, 1e-10))
    floor = level.max(axis=(1, 2), keepdims=True) - 8  # 80 dB below the clip's peak
    return (jnp.maximum(level, floor) + 4) / 4
