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

Table: TypeAlias = tuple[Float[Array, "R8 D"], Float[Array, "R8 D"]] | None


def frequencies(config: RotaryConfig | None, size: int) -> Float[np.ndarray, " size"] | None:
    """Of each channel."""
    if config is None:
        return None
    own = np.asarray(config.frequencies, np.float32)
    return np.pad(
        own.repeat(2) if config.interleaved else np.tile(own, 2), (0, size - 2 * len(own))
    )


def table_at(
    position: Int[Array, ""], frequencies: Ref, rows: int, config: RotaryConfig | None
) -> Table:
    if config is None:
        return None
    layout = layout_of(rows, *frequencies.shape)
    angles = position.astype(jnp.float32) * load(frequencies, layout.reduce(0))
    cos, sin = config.amplitude * jnp.cos(angles), config.amplitude * jnp.sin(angles)
    if config.rounded:
        cos, sin = (own.astype(jnp.bfloat16).astype(jnp.float32) for own in (cos, sin))
    return each_column(cos, rows, layout), each_column(sin, rows, layout)


def table_from_start(rows: int, size: int, config: RotaryConfig | None) -> Table:
    """A constant, for outside the kernel."""
    if config is None:
        return None
    with jax.ensure_compile_time_eval():
        angles = jnp.arange(rows)[:, None] * np.asarray(frequencies(config, size))
        return cos_and_sin(angles, config)


def scratch(rows: int, size: int, config: RotaryConfig | None) -> Any:
    return plgpu.SMEM((round_up(rows, ROW_STEP), size + 2 * _reach(config)), jnp.float32)


def rotated(
    x: Float[Array, "R D"], table: Table, config: RotaryConfig | None, scratch: Ref
) -> Float[Array, "R8 D"]:
    """The result has whole strips of rows, and those past `x`'s hold anything."""
    (count, size), reach = x.shape, _reach(config)
    store(scratch.at[:count, pl.ds(reach, size)], x)

    def shifted(by: int) -> Array:
        return load(scratch.at[: round_up(count, ROW_STEP), pl.ds(reach + by, size)])

    x = shifted(0)
    if config is None or table is None:
        return x
    pairs, channel = len(config.frequencies), indices(x.shape, 1, layout_of(*x.shape))
    is_first = channel & 1 == 0 if config.interleaved else channel < pairs
    partner = jnp.where(is_first, -shifted(reach), shifted(-reach))
    return jnp.where(channel < 2 * pairs, x * table[0] + partner * table[1], x)


def _reach(config: RotaryConfig | None) -> int:
    """How far a channel is from its partner."""
    return 0 if config is None else 1 if config.interleaved else len(config.frequencies)
