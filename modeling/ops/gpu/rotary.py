"""RoPE inside a kernel. Each channel meets its partner by way of shared memory."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from modeling.config import RotaryConfig
from modeling.ops.gpu.launching import Ref, round_up
from modeling.ops.gpu.operands import ROW_STEP
from modeling.ops.gpu.registers import each_column, indices, layout_of, load, store
from modeling.rotary import cos_and_sin

CosSin: TypeAlias = tuple[Float[Array, "R8 D"], Float[Array, "R8 D"]] | None


def frequencies(config: RotaryConfig | None, size: int) -> Float[np.ndarray, " size"] | None:
    """Each channel's angular frequency, and zero for those that are not rotated."""
    if config is None:
        return None
    by_pair = np.asarray(config.frequencies, np.float32)
    by_channel = by_pair.repeat(2) if config.interleaved else np.tile(by_pair, 2)
    return np.pad(by_channel, (0, size - len(by_channel)))


def table_at(
    position: Int[Array, ""], frequencies: Ref, rows: int, config: RotaryConfig | None
) -> CosSin:
    """The cosines and sines at one position, repeated for `rows`."""
    if config is None:
        return None
    layout = layout_of(rows, *frequencies.shape)
    angles = position.astype(jnp.float32) * load(frequencies, layout.reduce(0))
    cos, sin = config.amplitude * jnp.cos(angles), config.amplitude * jnp.sin(angles)
    if config.rounded:
        cos, sin = (part.astype(jnp.bfloat16).astype(jnp.float32) for part in (cos, sin))
    return each_column(cos, rows, layout), each_column(sin, rows, layout)


def table_from_start(rows: int, size: int, config: RotaryConfig | None) -> CosSin:
    """The cosines and sines of the first `rows` positions, as a constant to pass to a kernel."""
    if config is None:
        return None
    with jax.ensure_compile_time_eval():
        angles = jnp.arange(rows)[:, None] * np.asarray(frequencies(config, size))
        return cos_and_sin(angles, config)


def scratch(rows: int, size: int, config: RotaryConfig | None) -> Any:
    """The buffer that `rotate` needs, with a margin on each side for shifted reads."""
    return plgpu.SMEM((round_up(rows, ROW_STEP), size + 2 * _partner_distance(config)), jnp.float32)


def rotate(
    x: Float[Array, "R D"], table: CosSin, config: RotaryConfig | None, scratch: Ref
) -> Float[Array, "R8 D"]:
    """Apply RoPE. The result has whole strips of rows, and those past `x`'s hold anything."""
    count, size = x.shape
    distance = _partner_distance(config)
    store(scratch.at[:count, pl.ds(distance, size)], x)

    def shifted(by: int) -> Array:
        return load(scratch.at[: round_up(count, ROW_STEP), pl.ds(distance + by, size)])

    x = shifted(0)
    if config is None or table is None:
        return x
    cos, sin = table
    pairs = len(config.frequencies)
    channel = indices(x.shape, 1, layout_of(*x.shape))
    is_first = (channel & 1) == 0 if config.interleaved else channel < pairs
    partner = jnp.where(is_first, -shifted(distance), shifted(-distance))
    return jnp.where(channel < 2 * pairs, x * cos + partner * sin, x)


def _partner_distance(config: RotaryConfig | None) -> int:
    """How far a channel is from its partner."""
    if config is None:
        return 0
    return 1 if config.interleaved else len(config.frequencies)
