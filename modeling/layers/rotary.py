"""Rotary position encoding, and the published ways of stretching it to longer contexts."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.config import RotaryConfig

Frequencies = Float[np.ndarray, " pairs"]


def base_frequencies(theta: float, width: int) -> Frequencies:
    return theta ** -(np.arange(0, width, 2) / width)


def interleaved_rotary(theta: float, width: int, *, rounded: bool = False) -> RotaryConfig:
    frequencies = tuple(base_frequencies(theta, width).tolist())
    return RotaryConfig(frequencies, interleaved=True, rounded=rounded)


def llama3_frequencies(
    base: Frequencies, factor: float, low: float, high: float, context: int
) -> Frequencies:
    """Slow by `factor` the pairs that turn fewer than `low` times in `context`; blend to `high`."""
    kept = np.clip((context * base / (2 * math.pi) - low) / (high - low), 0, 1)
    return base * (kept + (1 - kept) / factor)


def yarn_frequencies(
    theta: float, width: int, factor: float, slow: float, fast: float, context: int
) -> Frequencies:
    """As `llama3_frequencies`, but the blend is linear in the pair's index."""

    def pair_that_turns(times: float) -> float:
        return width * math.log(context / (2 * math.pi * times)) / (2 * math.log(theta))

    first = max(math.floor(pair_that_turns(fast)), 0)
    last = min(math.ceil(pair_that_turns(slow)), width - 1)
    slowed = np.clip((np.arange(width // 2) - first) / max(last - first, 1e-3), 0, 1)
    return base_frequencies(theta, width) * (1 - slowed + slowed / factor)


def rotate(
    x: Float[Array, "B T H D"], positions: Int[Array, "B T"], config: RotaryConfig
) -> Float[Array, "B T H D"]:
    pairs = len(config.frequencies)
    angles = positions[:, :, None, None] * np.asarray(config.frequencies, np.float32)
    cos, sin = config.amplitude * jnp.cos(angles), config.amplitude * jnp.sin(angles)
    if config.rounded:
        to_bfloat16 = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
        cos, sin = to_bfloat16(cos), to_bfloat16(sin)
    turning, unturned = x[..., : 2 * pairs], x[..., 2 * pairs :]
    pair_shape, pair_axis = ((pairs, 2), -1) if config.interleaved else ((2, pairs), -2)
    a, b = jnp.unstack(turning.reshape(*x.shape[:-1], *pair_shape), axis=pair_axis)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=pair_axis)
    return jnp.concatenate([turned.reshape(turning.shape), unturned], axis=-1)
