"""What the steps of Mamba-2 and Gated DeltaNet share.

A step is two launches. The first updates the state in place, a few rows of a head to a block. The
second norms the output, which needs whole heads, and moves the convolution's window, which the
first one's blocks were all reading.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from modeling.config import RecurrentConfig
from modeling.ops.gpu.launching import MIN_BLOCKS, Index, Ref, array_of, launch
from modeling.ops.gpu.registers import LANES, THREADS, Layout, layout_of, load, load_column, store
from modeling.ops.recurrences import RecurrentState, RecurrentWeights

MAX_HELD = 32  # values of the state, or of a group's channels, in each thread


class RecurrenceBlock:
    """The part of a step that a block of the first launch works on."""

    def __init__(
        self, config: RecurrentConfig, size: int, unmixed: Any, window: Ref, weights: Any
    ) -> None:
        self.row, self.head = jax.lax.axis_index("row"), jax.lax.axis_index("head")
        self.group = jax.lax.div(self.head, config.heads_per_group)
        self.member = jax.lax.rem(self.head, config.heads_per_group)
        start = jax.lax.axis_index("part") * size
        self.size, self.values = size, pl.ds(start, size)
        self.first_value = self.member * config.head_dim + start  # among its group's
        self.layout = layout_of(size, config.state_size)
        self._unmixed, self._window = unmixed(self.row, self.group), window.at[self.row]
        self._config, self._weights = config, weights

    def mixed_values(self, offset: int) -> Float[Array, " size"]:
        return self._mixed(offset + self.first_value, self.size, self.layout.reduce(1))

    def mixed_keys(self, offset: int) -> Float[Array, " N"]:
        return self._mixed(offset, self._config.state_size, self.layout.reduce(0))

    def step(self, logit: Float[Array, ""]) -> Float[Array, ""]:
        """Softplus. Mosaic has no `log1p`, so the rounding of `1 + small` is divided out."""
        x = logit + self._weights.step_bias[self.head]
        small = jnp.exp(-jnp.abs(x))
        rounded = 1 + small
        log1p = jnp.where(rounded == 1, small, jnp.log(rounded) * small / (rounded - 1))
        return jnp.maximum(x, 0) + log1p

    def decay(self, step: Float[Array, ""]) -> Float[Array, ""]:
        return jnp.exp(-step * jnp.exp(self._weights.log_rate[self.head]))

    def _mixed(self, start: Index, size: int, layout: Layout) -> Array:
        channels = pl.ds(self.group * self._config.group_conv_width + start, size)
        rows = [self._window.at[tap, channels] for tap in range(self._window.shape[0])]
        rows.append(self._unmixed.at[pl.ds(start, size)])
        kernel, bias = self._weights.conv.at[channels], self._weights.conv_bias
        x = sum(load(row, layout) * load_column(kernel, n, layout) for n, row in enumerate(rows))
        return jax.nn.silu(x if bias is None else x + load(bias.at[channels], layout))


def recurrent_step(
    name: str,
    update: Callable[[RecurrenceBlock, Any, Array, Array], tuple[Array, Array]],
    finish: Callable[[Index, Index, Any, Ref, Ref], None],
    unmixed: Callable[[Any, Index, Index], Ref],
    inputs: Any,
    state: RecurrentState,
    n_valid: Int[Array, " B"],
    weights: RecurrentWeights,
    config: RecurrentConfig,
    dtype: str,
) -> tuple[Float[Array, "B 1 G*R*P"], RecurrentState]:
    """`update(block, inputs, state, is_valid)` gives a block's new state and its output.

    `finish(row, group, inputs, y, out)` writes a group's result, and `unmixed(inputs, row, group)`
    finds what enters its convolution.
    """
    batch, taps, _ = state.conv.shape
    size = _block_rows(config, batch)
    ssm, window = jax.new_ref(state.ssm), jax.new_ref(state.conv)

    def first(inputs: Any, window: Ref, n_valid: Ref, weights: Any, ssm: Ref, y: Ref) -> None:
        block = RecurrenceBlock(config, size, lambda *at: unmixed(inputs, *at), window, weights)
        part = ssm.at[block.row, block.head, block.values]
        updated, out = update(block, inputs, load(part), n_valid[block.row] > 0)
        store(part, updated)
        store(y.at[block.row, block.group, pl.ds(block.first_value, size)], out)

    def second(inputs: Any, y: Ref, n_valid: Ref, window: Ref, out: Ref) -> None:
        row, group = jax.lax.axis_index("row"), jax.lax.axis_index("group")
        channels = pl.ds(group * config.group_conv_width, config.group_conv_width)
        rows = [load(window.at[row, tap, channels]) for tap in range(1, taps)]
        rows.append(load(unmixed(inputs, row, group)))
        finish(row, group, inputs, y.at[row, group], out.at[row, group])

        @pl.when(n_valid[row] > 0)
        def _() -> None:
            for tap, values in enumerate(rows):
                store(window.at[row, tap, channels], values)

    shape = (batch, config.groups, config.group_width)
    grid = {"row": batch, "head": config.heads, "part": config.head_dim // size}
    y = launch(first, f"{name}_state", grid, array_of(*shape))(
        inputs, state.conv, n_valid, weights, ssm
    )
    grid = {"row": batch, "group": config.groups}
    y = launch(second, f"{name}_norm", grid, array_of(*shape, dtype=dtype))(
        inputs, y, n_valid, window
    )
    return y.reshape(batch, 1, -1), RecurrentState(jax.freeze(window), jax.freeze(ssm))


def fits(config: RecurrentConfig) -> bool:
    held = [
        size // math.gcd(size, THREADS) for size in (config.group_width, config.group_conv_width)
    ]
    return max(*held, 4 * config.state_size // math.gcd(config.state_size, LANES)) <= MAX_HELD


def _block_rows(config: RecurrentConfig, batch: int) -> int:
    """As many of a head's rows as the registers hold, unless that leaves too few blocks."""
    sizes = [
        size
        for size in range(config.head_dim, 0, -1)
        if config.head_dim % size == 0
        and size * config.state_size <= MAX_HELD * math.gcd(size * config.state_size, THREADS)
    ]
    blocks = batch * config.heads * config.head_dim
    is_small = config.head_dim * config.state_size <= MAX_HELD * THREADS
    return next((size for size in sizes if is_small or blocks // size >= MIN_BLOCKS), sizes[0])
