"""What the steps of Mamba-2 and Gated DeltaNet share.

A step is two launches. The first updates the state in place, a few rows of a head to a block. The
second norms the output, which needs whole heads, and moves the convolution's window, which the
first one's blocks were all reading.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from modeling.config import RecurrentConfig
from modeling.ops.gpu.launching import MIN_BLOCKS, Index, Ref, array_of, launch
from modeling.ops.gpu.registers import LANES, THREADS, Layout, layout_of, load, load_column, store
from modeling.ops.recurrences import RecurrentState, RecurrentWeights

MAX_THREAD_VALUES = 32  # values of the state, or of a group's channels, in each thread


class RecurrenceBlock:
    """The part of a step that a block of the first launch works on."""

    def __init__(
        self, config: RecurrentConfig, size: int, unmixed: Any, window: Ref, weights: Any
    ) -> None:
        self.row, self.head = jax.lax.axis_index("row"), jax.lax.axis_index("head")
        self.group = jax.lax.div(self.head, config.heads_per_group)
        self.head_in_group = jax.lax.rem(self.head, config.heads_per_group)
        start = jax.lax.axis_index("part") * size
        self.size = size
        self.values = pl.ds(start, size)
        self.first_value = self.head_in_group * config.head_dim + start  # among its group's
        self.layout = layout_of(size, config.state_size)
        self._unmixed = unmixed(self.row, self.group)
        self._window = window.at[self.row]
        self._config = config
        self._weights = weights

    def mixed_values(self, offset: int) -> Float[Array, " size"]:
        """The convolution's output for this block's values, which start at `offset` in a group."""
        return self._convolve(offset + self.first_value, self.size, self.layout.reduce(1))

    def mixed_keys(self, offset: int) -> Float[Array, " N"]:
        """The convolution's output for a vector of the state's size, at `offset` in the group."""
        return self._convolve(offset, self._config.state_size, self.layout.reduce(0))

    def step(self, logit: Float[Array, ""]) -> Float[Array, ""]:
        """The head's step size: the softplus of its logit and its bias."""
        x = logit + self._weights.step_bias[self.head]
        small = jnp.exp(-jnp.abs(x))
        rounded = 1 + small
        # Mosaic has no `log1p`, so the rounding of `1 + small` is divided out.
        log1p = jnp.where(rounded == 1, small, jnp.log(rounded) * small / (rounded - 1))
        return jnp.maximum(x, 0) + log1p

    def decay(self, step: Float[Array, ""]) -> Float[Array, ""]:
        """The share of the head's state that is left after a step of this size."""
        return jnp.exp(-step * jnp.exp(self._weights.log_rate[self.head]))

    def _convolve(self, start: Index, size: int, layout: Layout) -> Array:
        channels = pl.ds(self.group * self._config.group_conv_width + start, size)
        rows = [self._window.at[tap, channels] for tap in range(self._window.shape[0])]
        rows.append(self._unmixed.at[pl.ds(start, size)])
        kernel = self._weights.conv.at[channels]
        bias = self._weights.conv_bias
        x = sum(load(row, layout) * load_column(kernel, n, layout) for n, row in enumerate(rows))
        if bias is not None:
            x += load(bias.at[channels], layout)
        return jax.nn.silu(x)


def recurrent_step(
    name: str,
    *,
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
    """Run one step of a recurrent mixer, which three functions describe.

    `update(block, inputs, state, is_valid)` gives a block's new state and its output.
    `finish(row, group, inputs, y, out)` writes a group's result.
    `unmixed(inputs, row, group)` finds what enters a group's convolution.
    """
    batch, taps, _ = state.conv.shape
    size = _block_rows(config, batch)
    ssm, window = jax.new_ref(state.ssm), jax.new_ref(state.conv)

    def update_state(
        inputs: Any, window: Ref, n_valid: Ref, weights: Any, ssm: Ref, y: Ref
    ) -> None:
        block = RecurrenceBlock(config, size, partial(unmixed, inputs), window, weights)
        part = ssm.at[block.row, block.head, block.values]
        updated, out = update(block, inputs, load(part), n_valid[block.row] > 0)
        store(part, updated)
        store(y.at[block.row, block.group, pl.ds(block.first_value, size)], out)

    def write_output(inputs: Any, y: Ref, n_valid: Ref, window: Ref, out: Ref) -> None:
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
    run = launch(update_state, f"{name}_state", grid, array_of(*shape))
    y = run(inputs, state.conv, n_valid, weights, ssm)
    grid = {"row": batch, "group": config.groups}
    run = launch(write_output, f"{name}_norm", grid, array_of(*shape, dtype=dtype))
    y = run(inputs, y, n_valid, window)
    return y.reshape(batch, 1, -1), RecurrentState(jax.freeze(window), jax.freeze(ssm))


def fits(config: RecurrentConfig) -> bool:
    """Whether a block's registers hold a group's channels, and a few rows of a head's state."""
    widths = (config.group_width, config.group_conv_width)
    channel_values = max(width // math.gcd(width, THREADS) for width in widths)
    state_values = 4 * config.state_size // math.gcd(config.state_size, LANES)
    return max(channel_values, state_values) <= MAX_THREAD_VALUES


def _block_rows(config: RecurrentConfig, batch: int) -> int:
    """How many of a head's rows a block takes.

    It is as many as the registers hold, unless that leaves too few blocks.
    """

    def fits_registers(rows: int) -> bool:
        values = rows * config.state_size
        return values <= MAX_THREAD_VALUES * math.gcd(values, THREADS)

    divisors = [rows for rows in range(config.head_dim, 0, -1) if config.head_dim % rows == 0]
    sizes = [rows for rows in divisors if fits_registers(rows)]
    is_small = config.head_dim * config.state_size <= MAX_THREAD_VALUES * THREADS
    all_rows = batch * config.heads * config.head_dim
    for rows in sizes:
        if is_small or all_rows // rows >= MIN_BLOCKS:
            return rows
    return sizes[0]
