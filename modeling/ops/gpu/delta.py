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
    keys, values, channels = config.state_size, config.head_dim, config.group_conv_width

    def unmixed(inputs: Any, row: Index, group: Index) -> Ref:
        return inputs[0].unmixed.at[row, 0, pl.ds(group * channels, channels)]

    def update(
        block: RecurrenceBlock, inputs: Any, state: Array, is_valid: Array
    ) -> tuple[Array, Array]:
        x, layout, at = inputs[0], block.layout, (block.row, 0, block.head)

        def unit_length(offset: int) -> Float[Array, "size N"]:
            own = block.mixed_keys(offset)
            return each_column(
                own * jax.lax.rsqrt(jnp.sum(own * own) + KEY_EPS), block.size, layout
            )

        query, key, value = (
            unit_length(0) * keys**-0.5,
            unit_length(keys),
            block.mixed_values(2 * keys),
        )
        state *= block.decay(jnp.where(is_valid, block.step(x.step[at]), 0))
        strength = jnp.where(is_valid, jax.nn.sigmoid(x.strength[at]), 0)
        state += each_row(strength * (value - jnp.sum(state * key, axis=1)), keys, layout) * key
        return state, jnp.sum(state * query, axis=1)

    def finish(row: Index, group: Index, inputs: Any, y: Ref, out: Ref) -> None:
        x, norm = inputs
        for start in range(0, config.group_width, values):
            gate = load(x.gate.at[row, 0, pl.ds(group * config.group_width + start, values)])
            head = load(y.at[pl.ds(start, values)])
            head = head * jax.lax.rsqrt(jnp.sum(head * head) / values + norm.eps) * load(norm.gain)
            store(out.at[pl.ds(start, values)], (head * jax.nn.silu(gate)).astype(dtype))

    return recurrent_step(
        "delta", update, finish, unmixed, (x, norm), state, n_valid, weights, config, dtype
    )


def _variant(x: DeltaInputs, *_: Any, config: DeltaConfig, **__: Any) -> str | None:
    return "gated_delta" if x.unmixed.shape[1] == 1 and fits(config) else None


gated_delta = Kernel(_step, _variant)
