"""Gated DeltaNet: a chunked scan for many tokens and a constant-size recurrence for one.

Each head's state maps keys to values. A step decays it, then corrects what it holds for the key.
Channels are ordered by key head. Below, G is key heads, R value heads for each, P the size of a
value and N the size of a key.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.config import DeltaConfig
from modeling.ops.dispatch import operation
from modeling.ops.linear import Norm, normed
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

CHUNK = 64
KEY_EPS = 1e-6

State = Float[Array, "B G R P N"]


class DeltaInputs(NamedTuple):
    """The outputs of the mixer's input projections."""

    unmixed: Float[Array, "B T channels"]  # each group's query, key and values
    gate: Float[Array, "B T G*R*P"]
    step: Float[Array, "B T G*R"]
    strength: Float[Array, "B T G*R"]  # of the correction: the paper's beta, before its sigmoid


def recurrent_step(
    state: State,
    query: Float[Array, "B 1 G N"],
    key: Float[Array, "B 1 G N"],
    value: Float[Array, "B 1 G R P"],
    strength: Float[Array, "B 1 G R"],
    log_decay: Float[Array, "B 1 G R"],
) -> tuple[State, Float[Array, "B 1 G R P"]]:
    """Advance the state by one token. Returns it and the token's output."""
    state *= jnp.exp(log_decay[:, 0, ..., None, None])
    correction = strength[:, 0, ..., None] * (value[:, 0] - read_out(state, key))
    state += correction[..., None] * key[:, 0, :, None, None]
    return state, read_out(state, query)[:, None]


def unit_triangular_inverse(lower: Float[Array, "*stack T T"]) -> Float[Array, "*stack T T"]:
    """The inverse of the identity plus the part of `lower` below its diagonal.

    It joins ever larger diagonal blocks by plain products, which are quicker than a library's
    solver and can be sharded.
    """
    rows, columns = np.indices(lower.shape[-2:])
    # The highest bit in which a row and a column differ says at which doubling their blocks join.
    doublings = range((len(rows) - 1).bit_length())
    is_below = rows > columns
    joins = jnp.array([is_below & ((rows ^ columns) >> bit == 1) for bit in doublings])

    def join(inverse: Array, is_joining: Array) -> tuple[Array, None]:
        product = contract("...tu,...us->...ts", jnp.where(is_joining, lower, 0), inverse)
        return inverse - contract("...tu,...us->...ts", inverse, product), None

    identity = jnp.broadcast_to(jnp.eye(len(rows)), lower.shape)
    inverse, _ = jax.lax.scan(join, identity, joins)
    return inverse


def chunked_scan(
    state: State,
    query: Float[Array, "B T G N"],
    key: Float[Array, "B T G N"],
    value: Float[Array, "B T G R P"],
    strength: Float[Array, "B T G R"],
    log_decay: Float[Array, "B T G R"],
) -> tuple[State, Float[Array, "B T G R P"]]:
    """Advance the state by many tokens. Returns it and their outputs.

    Within a chunk each correction depends on the earlier ones, which makes a triangular system.
    """
    batch, length = value.shape[:2]
    inputs = (query, key, value, strength, log_decay)
    query, key, value, strength, log_decay = (in_chunks(x, min(CHUNK, length)) for x in inputs)
    decays = decays_within(log_decay)

    def key_scores(rows: Float[Array, "B chunks T G N"]) -> Float[Array, "B chunks G R T S"]:
        return contract("bctgn,bcsgn->bcgts", rows, key)[:, :, :, None] * decays.between

    def by_head(x: Float[Array, "B chunks T G R X"]) -> Float[Array, "B chunks G R T X"]:
        return jnp.moveaxis(x, 2, -2)

    def apply_decay(
        rows: Float[Array, "B chunks T G N"], decay: Array
    ) -> Float[Array, "B chunks G R T N"]:
        return by_head(rows[..., None, :] * decay[..., None])

    # Solved for both of its parts, so that the state that enters a chunk can be applied later.
    strength = by_head(strength[..., None])
    parts = jnp.concatenate([by_head(value), apply_decay(key, decays.since_start)], axis=-1)
    inverse = unit_triangular_inverse(strength * key_scores(key))
    solved = contract("...ts,...sx->...tx", inverse, strength * parts)
    from_values, from_keys = jnp.split(solved, [value.shape[-1]], axis=-1)

    def advance_chunk(state: State, chunk: tuple[Array, ...]) -> tuple[State, Array]:
        from_values, from_keys, reads, affinity, writes, chunk_decay = chunk
        corrections = from_values - contract("bgrtn,bgrpn->bgrtp", from_keys, state)
        y = contract("bgrtn,bgrpn->bgrtp", reads, state)
        y += contract("bgrts,bgrsp->bgrtp", affinity, corrections)
        written = contract("bgrtp,bgrtn->bgrpn", corrections, writes)
        return chunk_decay[..., None, None] * state + written, y

    reads = apply_decay(query, decays.since_start)
    writes = apply_decay(key, decays.until_end)
    affinity = key_scores(query)
    chunks = (from_values, from_keys, reads, affinity, writes, decays.since_start[:, :, -1])
    state, y = jax.lax.scan(advance_chunk, state, tuple(x.swapaxes(0, 1) for x in chunks))
    y = y.transpose(1, 0, 4, 2, 3, 5)
    return state, y.reshape(batch, -1, *y.shape[3:])[:, :length]


def _unit_length(x: Float[Array, "*rows N"]) -> Float[Array, "*rows N"]:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + KEY_EPS)


@operation
def gated_delta(
    x: DeltaInputs,
    state: RecurrentState,
    n_valid: Int[Array, " B"],
    weights: RecurrentWeights,
    norm: Norm,
    *,
    config: DeltaConfig,
    dtype: str,
) -> tuple[Float[Array, "B T G*R*P"], RecurrentState]:
    """The mixer between its projections: convolution, recurrence, norm and gate."""
    batch, length, _ = x.unmixed.shape
    mixed, conv = short_convolution(x.unmixed, state.conv, n_valid, weights)
    by_group = (batch, length, config.groups, -1)
    key_size = config.state_size
    query, key, value = jnp.split(mixed.reshape(by_group), [key_size, 2 * key_size], axis=-1)
    log_decay = -jnp.exp(weights.log_rate) * jax.nn.softplus(x.step + weights.step_bias)
    strength = jax.nn.sigmoid(x.strength)
    # With no decay and no strength a step changes nothing, so padding leaves no trace.
    is_valid = length_mask(n_valid, length)[..., None]
    advance = recurrent_step if length == 1 else chunked_scan
    ssm, y = advance(
        state.ssm.reshape(batch, config.groups, -1, *state.ssm.shape[2:]),
        _unit_length(query) * key_size**-0.5,
        _unit_length(key),
        value.reshape(*by_group, config.head_dim),
        jnp.where(is_valid, strength, 0).reshape(by_group),
        jnp.where(is_valid, log_decay, 0).reshape(by_group),
    )
    y = normed(y, norm).reshape(batch, length, -1) * jax.nn.silu(x.gate)
    return y.astype(dtype), RecurrentState(conv, ssm.reshape(state.ssm.shape))
