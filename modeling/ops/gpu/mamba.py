"""A decode step of Mamba-2."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from modeling.config import MambaConfig
from modeling.ops.dispatch import Kernel
from modeling.ops.gpu.launching import Index, Ref
from modeling.ops.gpu.recurrences import RecurrenceBlock, fits, recurrent_step
from modeling.ops.gpu.registers import each_column, each_row, load, store
from modeling.ops.linear import Norm
from modeling.ops.recurrences import RecurrentState, RecurrentWeights


def _step(
    projected: Float[Array, "B 1 G features"],
    state: RecurrentState,
    n_valid: Int[Array, " B"],
    weights: RecurrentWeights,
    skip: Float[Array, " heads"],
    norm: Norm,
    *,
    config: MambaConfig,
    dtype: str,
) -> tuple[Float[Array, "B 1 G*R*P"], RecurrentState]:
    """The kernel of `mamba`, for one token."""
    inner = config.group_width
    state_size = config.state_size

    def unmixed(inputs: Any, row: Index, group: Index) -> Ref:
        projected, _, _ = inputs
        return projected.at[row, 0, group, pl.ds(inner, config.group_conv_width)]

    def update(
        block: RecurrenceBlock, inputs: Any, state: Array, is_valid: Array
    ) -> tuple[Array, Array]:
        projected, skip, _ = inputs
        layout = block.layout
        x = block.mixed_values(0)
        write = block.mixed_keys(inner)
        read = block.mixed_keys(inner + state_size)
        step_column = inner + config.group_conv_width + block.head_in_group
        logit = projected[block.row, 0, block.group, step_column]
        step = jnp.where(is_valid, jnp.clip(block.step(logit), *config.step_limits), 0)
        state *= block.decay(step)
        state += each_row(x * step, state_size, layout) * each_column(write, block.size, layout)
        y = jnp.sum(state * each_column(read, block.size, layout), axis=1)
        return state, y + skip[block.head] * x

    def finish(row: Index, group: Index, inputs: Any, y: Ref, out: Ref) -> None:
        projected, _, norm = inputs
        gain = load(norm.gain.at[pl.ds(group * inner, inner)])
        gated = load(y) * jax.nn.silu(load(projected.at[row, 0, group, :inner]))
        scale = jax.lax.rsqrt(jnp.sum(gated * gated) / inner + norm.eps)
        store(out, (gated * scale * gain).astype(dtype))

    return recurrent_step(
        "mamba",
        update=update,
        finish=finish,
        unmixed=unmixed,
        inputs=(projected, skip, norm),
        state=state,
        n_valid=n_valid,
        weights=weights,
        config=config,
        dtype=dtype,
    )


def _variant(projected: Array, *_: Any, config: MambaConfig, **__: Any) -> str | None:
    return "mamba" if projected.shape[1] == 1 and fits(config) else None


mamba = Kernel(_step, _variant)
