"""Rotary position encoding, and the published ways of stretching it to longer contexts."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.config import RotaryConfig

Frequencies = Float[np.ndarray, " pairs"]
Stretch = Callable[[Frequencies], Frequencies]


class Table(tuple[float, ...]):
    """Frequencies whose bits do not depend on the processor, since a fingerprint digests them."""

    # The same by numpy, whose last bit depends on the processor. Stored fingerprints may hold it.
    by_numpy: tuple[float, ...]


def frequency_table(theta: float, width: int, stretch: Stretch = np.asarray) -> Table:
    """RoPE's frequencies for `width` channels and the base `theta`, after `stretch`."""
    exponents = -(np.arange(0, width, 2) / width)
    frequencies = np.array([math.pow(theta, exponent) for exponent in exponents])
    table = Table(stretch(frequencies).tolist())
    table.by_numpy = tuple(stretch(theta**exponents).tolist())
    return table


def interleaved_rotary(theta: float, width: int, *, rounded: bool = False) -> RotaryConfig:
    """A RoPE that pairs each channel with its neighbour."""
    return RotaryConfig(frequency_table(theta, width), interleaved=True, rounded=rounded)


def llama3_frequencies(
    base: Frequencies, factor: float, low: float, high: float, context: int
) -> Frequencies:
    """Llama 3's scaling of the frequencies.

    Pairs that turn fewer than `low` times in `context` positions are slowed by `factor`. Those that
    turn more than `high` times stay as they are, and those between are blended.
    """
    turns = context * base / (2 * math.pi)
    unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
    return base * (unscaled_share + (1 - unscaled_share) / factor)


def yarn_frequencies(
    base: Frequencies, theta: float, factor: float, slow: float, fast: float, context: int
) -> Frequencies:
    """YaRN's scaling: as `llama3_frequencies`, but the blend is linear in the pair's index."""
    width = 2 * len(base)

    def pair_that_turns(times: float) -> float:
        return width * math.log(context / (2 * math.pi * times)) / (2 * math.log(theta))

    first = max(math.floor(pair_that_turns(fast)), 0)
    last = min(math.ceil(pair_that_turns(slow)), width - 1)
    scaled_share = np.clip((np.arange(width // 2) - first) / max(last - first, 1e-3), 0, 1)
    return base * (1 - scaled_share + scaled_share / factor)


def cos_and_sin(angles: Float[Array, "*shape"], config: RotaryConfig) -> tuple[Array, Array]:
    cos, sin = config.amplitude * jnp.cos(angles), config.amplitude * jnp.sin(angles)
    if not config.rounded:
        return cos, sin
    to_bfloat16 = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    return to_bfloat16(cos), to_bfloat16(sin)


def rotate(
    x: Float[Array, "B T H D"], positions: Int[Array, "B T"], config: RotaryConfig
) -> Float[Array, "B T H D"]:
    """Apply RoPE to queries or keys."""
    pairs = len(config.frequencies)
    angles = positions[:, :, None, None] * np.asarray(config.frequencies, np.float32)
    cos, sin = cos_and_sin(angles, config)
    rotary_part, pass_through = x[..., : 2 * pairs], x[..., 2 * pairs :]
    pair_shape = (pairs, 2) if config.interleaved else (2, pairs)
    pair_axis = -1 if config.interleaved else -2
    a, b = jnp.unstack(rotary_part.reshape(*x.shape[:-1], *pair_shape), axis=pair_axis)
    rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=pair_axis)
    return jnp.concatenate([rotated.reshape(rotary_part.shape), pass_through], axis=-1)
