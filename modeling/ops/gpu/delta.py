"""A decode step of Gated DeltaNet."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from modeling.config import DeltaConfig
from modeling.ops.delta import KEY_EPS, DeltaInputs
from modeling.ops.dispatch import Kernel
from modeling.ops.gpu.launching import Index, Ref
from modeling.ops.gpu.recurrences import RecurrenceBlock, fits, recurrent_step
from modeling.ops.gpu.registers import each_column, each_row, load, store
from modeling.ops.linear import Norm
from modeling.ops.recurrences import RecurrentState, RecurrentWeights


def _step(
    x: DeltaInputs,
    state: RecurrentState,
    n_valid: Int[Array, " B"],
    weights: RecurrentWeights,
    norm: Norm,
    *,
    config: DeltaConfig,
    dtype: str,
) -> tuple[Float[Array, "B 1 G*R*P"], RecurrentState]:
    """The kernel of `gated_delta`, for one token."""
    key_size = config.state_size
    value_size = config.head_dim
    channels = config.group_conv_width

    def unmixed(inputs: Any, row: Index, group: Index) -> Ref:
        x, _ = inputs
        return x.unmixed.at[row, 0, pl.ds(group * channels, channels)]

    def update(
        block: RecurrenceBlock, inputs: Any, state: Array, is_valid: Array
    ) -> tuple[Array, Array]:
        x, _ = inputs
        layout = block.layout
        head = (block.row, 0, block.head)

        def unit_length(offset: int) -> Float[Array, "size N"]:
            vector = block.mixed_keys(offset)
            vector *= jax.lax.rsqrt(jnp.sum(vector * vector) + KEY_EPS)
            return each_column(vector, block.size, layout)

        query = unit_length(0) * key_size**-0.5
        key = unit_length(key_size)
        value = block.mixed_values(2 * key_size)
        state *= block.decay(jnp.where(is_valid, block.step(x.step[head]), 0))
        strength = jnp.where(is_valid, jax.nn.sigmoid(x.strength[head]), 0)
        correction = strength * (value - jnp.sum(state * key, axis=1))
        state += each_row(correction, key_size, layout) * key
        return state, jnp.sum(state * query, axis=1)

    def finish(row: Index, group: Index, inputs: Any, y: Ref, out: Ref) -> None:
        x, norm = inputs
        for start in range(0, config.group_width, value_size):
            gate = load(x.gate.at[row, 0, pl.ds(group * config.group_width + start, value_size)])
            head = load(y.at[pl.ds(start, value_size)])
            scale = jax.lax.rsqrt(jnp.sum(head * head) / value_size + norm.eps)
            head = head * scale * load(norm.gain)
            store(out.at[pl.ds(start, value_size)], (head * jax.nn.silu(gate)).astype(dtype))

    return recurrent_step(
        "delta",
        update=update,
        finish=finish,
        unmixed=unmixed,
        inputs=(x, norm),
        state=state,
        n_valid=n_valid,
        weights=weights,
        config=config,
        dtype=dtype,
    )


def _variant(x: DeltaInputs, *_: Any, config: DeltaConfig, **__: Any) -> str | None:
    return "gated_delta" if x.unmixed.shape[1] == 1 and fits(config) else None


gated_delta = Kernel(_step, _variant)
