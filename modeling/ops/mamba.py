"""Mamba-2: a chunked scan for many tokens and a constant-size recurrence for one.

Channels are ordered by group, so that a mesh can split the layer by whole groups.
In the shapes below, G is groups, R heads per group, P the head size and N the state size.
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
    def by_head(own: Array) -> Array:
        return jax.lax.collapse(jnp.broadcast_to(own, state.shape), 1, 3)

    # In its stored shape and behind a barrier, a CPU updates it in place and only once.
    added = by_head(x[:, 0, ..., None]) * by_head(write[:, 0, :, None, None])
    after = by_head(jnp.exp(log_decay[:, 0, ..., None, None])) * by_head(state) + added
    if current_backend().platform == "cpu":
        after = jax.lax.optimization_barrier(after)
    state = after.reshape(state.shape)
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
    """All between the two projections. A group's features are its gate, x, B, C and steps."""
    (batch, length, groups, _), inner = projected.shape, config.group_width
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
    driving = (x * step[..., None], log_decay, write, read)
    if length == 1:
        ssm, y = recurrent_step(ssm, *driving)
    else:
        ssm, y = chunked_scan(ssm, *driving, config.chunk)
    y += skip.reshape(groups, -1, 1) * x

    y = unit_rms(y.reshape(gate.shape) * jax.nn.silu(gate), norm.eps) * norm.gain.reshape(
        groups, -1
    )
    after = RecurrentState(conv, ssm.reshape(state.ssm.shape))
    return y.reshape(batch, length, -1).astype(dtype), after
