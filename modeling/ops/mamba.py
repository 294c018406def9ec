"""Mamba-2: a chunked scan for many tokens and a constant-size recurrence for one.

Channels are ordered by group, so that a mesh can split the layer by whole groups.
In the shapes below, G is groups, R heads per group, P the head size and N the state size.
`write` and `read` are the paper's B and C.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling.config import MambaConfig
from modeling.ops.dispatch import current_backend, operation
from modeling.ops.linear import Norm, unit_rms
from modeling.ops.recurrences import (
    RecurrentState,
    RecurrentWeights,
    contract,
    decays_within,
    in_chunks,
    read_out,
    short_convolution,
)
from modeling.sequences import length_mask


def recurrent_step(
    state: Float[Array, "B G R P N"],
    x: Float[Array, "B 1 G R P"],
    log_decay: Float[Array, "B 1 G R"],
    write: Float[Array, "B 1 G N"],
    read: Float[Array, "B 1 G N"],
) -> tuple[Float[Array, "B G R P N"], Float[Array, "B 1 G R P"]]:
    """Advance the state by one token. Returns it and the token's output."""

    def by_head(factor: Array) -> Array:
        return jax.lax.collapse(jnp.broadcast_to(factor, state.shape), 1, 3)

    # In its stored shape and behind a barrier, a CPU updates it in place and only once.
    added = by_head(x[:, 0, ..., None]) * by_head(write[:, 0, :, None, None])
    updated = by_head(jnp.exp(log_decay[:, 0, ..., None, None])) * by_head(state) + added
    if current_backend().platform == "cpu":
        updated = jax.lax.optimization_barrier(updated)
    state = updated.reshape(state.shape)
    return state, read_out(state, read)[:, None]


def chunked_scan(
    state: Float[Array, "B G R P N"],
    x: Float[Array, "B T G R P"],
    log_decay: Float[Array, "B T G R"],
    write: Float[Array, "B T G N"],
    read: Float[Array, "B T G N"],
    chunk: int,
) -> tuple[Float[Array, "B G R P N"], Float[Array, "B T G R P"]]:
    """Advance the state by many tokens. Returns it and their outputs.

    The recurrence is computed as attention within chunks, with only the state carried between them.
    """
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
    chunk_decays = since_start[:, :, -1].swapaxes(0, 1)
    state, start_states = jax.lax.scan(carry_over, state, (chunk_decays, added))
    y = within + contract("cbgrpn,bctgn->bctgrp", start_states, read) * since_start[..., None]
    return state, y.reshape(batch, -1, *y.shape[3:])[:, :length]


@operation
def mamba(
    projected: Float[Array, "B T G features"],
    state: RecurrentState,
    n_valid: Int[Array, " B"],
    weights: RecurrentWeights,
    skip: Float[Array, " heads"],
    norm: Norm,
    *,
    config: MambaConfig,
    dtype: str,
) -> tuple[Float[Array, "B T G*R*P"], RecurrentState]:
    """The mixer between its two projections: convolution, recurrence, gate and norm.

    A group's features in `projected` are its gate, x, B, C and steps.
    """
    batch, length, groups, _ = projected.shape
    inner = config.group_width
    gate, unmixed, step = jnp.split(projected, [inner, inner + config.group_conv_width], axis=-1)
    mixed, conv = short_convolution(
        unmixed.reshape(batch, length, -1), state.conv, n_valid, weights
    )
    x, write, read = jnp.split(
        mixed.reshape(unmixed.shape), [inner, inner + config.state_size], axis=-1
    )
    x = x.reshape(*step.shape, config.head_dim)

    step = jax.nn.softplus(step + weights.step_bias.reshape(groups, -1))
    step = jnp.clip(step, *config.step_limits)
    # A step of zero neither decays the state nor adds to it, so padding leaves no trace.
    step = jnp.where(length_mask(n_valid, length)[..., None, None], step, 0)
    log_decay = -step * jnp.exp(weights.log_rate.reshape(groups, -1))

    ssm = state.ssm.reshape(batch, groups, -1, *state.ssm.shape[2:])
    inputs = (x * step[..., None], log_decay, write, read)
    if length == 1:
        ssm, y = recurrent_step(ssm, *inputs)
    else:
        ssm, y = chunked_scan(ssm, *inputs, config.chunk)
    y += skip.reshape(groups, -1, 1) * x

    gated = y.reshape(gate.shape) * jax.nn.silu(gate)
    y = unit_rms(gated, norm.eps) * norm.gain.reshape(groups, -1)
    next_state = RecurrentState(conv, ssm.reshape(state.ssm.shape))
    return y.reshape(batch, length, -1).astype(dtype), next_state
