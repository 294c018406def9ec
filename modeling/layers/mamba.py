"""Mamba-2: a chunked scan for many tokens and a constant-size recurrence for one.

Channels are ordered by group, so that a mesh can split the layer by whole groups.
In the shapes below, G is groups, R heads per group, P the head size and N the state size.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling.config import MambaConfig
from modeling.layers.norms import unit_rms
from modeling.layers.recurrent import (
    RecurrentState,
    contract,
    decays_within,
    in_chunks,
    log_uniform,
    read_out,
    short_convolution,
)
from modeling.sequences import length_mask
from modeling.weights import Dense, Initializer, parameter


def recurrent_step(
    state: Float[Array, "B G R P N"],
    x: Float[Array, "B 1 G R P"],
    log_decay: Float[Array, "B 1 G R"],
    write: Float[Array, "B 1 G N"],
    read: Float[Array, "B 1 G N"],
) -> tuple[Float[Array, "B G R P N"], Float[Array, "B 1 G R P"]]:
    state = jnp.exp(log_decay[:, 0, ..., None, None]) * state
    state += x[:, 0, ..., None] * write[:, 0, :, None, None]
    return state, read_out(state, read)[:, None]


def chunked_scan(
    state: Float[Array, "B G R P N"],
    x: Float[Array, "B T G R P"],
    log_decay: Float[Array, "B T G R"],
    write: Float[Array, "B T G N"],
    read: Float[Array, "B T G N"],
    chunk: int,
) -> tuple[Float[Array, "B G R P N"], Float[Array, "B T G R P"]]:
    """The recurrence as attention within chunks, with only the state carried between them."""
    batch, length = x.shape[:2]
    x, log_decay, write, read = (
        in_chunks(a, min(chunk, length)) for a in (x, log_decay, write, read)
    )
    since_start, until_end, between = decays_within(log_decay)
    affinity = contract("bctgn,bcsgn->bcgts", read, write)
    within = contract("bcgrts,bcsgrp->bctgrp", affinity[:, :, :, None] * between, x)

    def carry_over(state: Array, chunk_summary: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, added = chunk_summary
        return decay[..., None, None] * state + added, state

    added = contract("bcsgrp,bcsgn->cbgrpn", x * until_end[..., None], write)
    state, entering = jax.lax.scan(carry_over, state, (since_start[:, :, -1].swapaxes(0, 1), added))
    y = within + contract("cbgrpn,bctgn->bctgrp", entering, read) * since_start[..., None]
    return state, y.reshape(batch, -1, *y.shape[3:])[:, :length]


class Mamba(nn.Module):
    config: MambaConfig
    norm_eps: float

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "B T D"], state: RecurrentState | None, n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T D"], RecurrentState]:
        config = self.config
        batch, length, width = inputs.shape
        if state is None:
            state = RecurrentState.empty(config, batch)

        def by_group(name: str, size: int, init: Initializer) -> Float[Array, "G size"]:
            values = parameter(self, name, (config.groups * size,), ("groups",), init)
            return values.reshape(config.groups, size)

        inner, heads = config.group_width, config.heads_per_group
        features = config.groups * (inner + config.group_conv_width + heads)
        projected = Dense(features, ("groups", "embed"), config.bias, name="in")(inputs)
        gate, unmixed, step = jnp.split(
            projected.reshape(batch, length, config.groups, -1),
            [inner, inner + config.group_conv_width],
            axis=-1,
        )
        mixed, conv = short_convolution(
            self, unmixed.reshape(batch, length, -1), state.conv, n_valid, config.conv_bias
        )
        x, write, read = jnp.split(
            mixed.reshape(unmixed.shape), [inner, inner + config.state_size], axis=-1
        )
        x = x.reshape(*step.shape, config.head_dim)

        step = jax.nn.softplus(step + by_group("step_bias", heads, log_uniform(1e-3, 1e-1)))
        step = jnp.clip(step, *config.step_limits)
        # A step of zero neither decays the state nor adds to it, so padding leaves no trace.
        step = jnp.where(length_mask(n_valid, length)[..., None, None], step, 0)
        log_decay = -step * jnp.exp(by_group("log_rate", heads, log_uniform(1, 16)))

        ssm = state.ssm.reshape(batch, config.groups, heads, config.head_dim, -1)
        driving = (x * step[..., None], log_decay, write, read)
        if length == 1:
            ssm, y = recurrent_step(ssm, *driving)
        else:
            ssm, y = chunked_scan(ssm, *driving, config.chunk)
        y += by_group("skip", heads, nn.initializers.ones)[..., None] * x

        y = unit_rms(y.reshape(gate.shape) * jax.nn.silu(gate), self.norm_eps)
        y *= by_group("gain", inner, nn.initializers.ones)
        out = Dense(width, ("embed", "groups"), config.bias, name="out")
        return out(y.reshape(batch, length, -1)), RecurrentState(conv, ssm.reshape(state.ssm.shape))
