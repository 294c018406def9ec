"""Mamba-2: a chunked scan for many tokens and a constant-size recurrence for one.

Channels are ordered by group, so that a mesh can split the layer by whole groups.
In the shapes below, G is groups, R heads per group, P the head size and N the state size.
"""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from modeling.config import MambaConfig
from modeling.layers.norms import unit_rms
from modeling.sequences import length_mask, take_window
from modeling.weights import EXACT, Dense, Initializer, parameter


class MambaState(struct.PyTreeNode):
    conv: Float[Array, "B kernel-1 channels"]
    ssm: Float[Array, "B heads P N"]

    @classmethod
    def empty(cls, config: MambaConfig, batch: int) -> Self:
        channels = config.groups * config.group_conv_width
        return cls(
            conv=jnp.zeros((batch, config.conv_kernel - 1, channels), jnp.float32),
            ssm=jnp.zeros((batch, config.heads, config.head_dim, config.state_size), jnp.float32),
        )


def recurrent_step(
    state: Float[Array, "B G R P N"],
    x: Float[Array, "B 1 G R P"],
    log_decay: Float[Array, "B 1 G R"],
    write: Float[Array, "B 1 G N"],
    read: Float[Array, "B 1 G N"],
) -> tuple[Float[Array, "B G R P N"], Float[Array, "B 1 G R P"]]:
    state = jnp.exp(log_decay[:, 0, ..., None, None]) * state
    state += x[:, 0, ..., None] * write[:, 0, :, None, None]
    return state, jnp.sum(state * read[:, 0, :, None, None], axis=-1)[:, None]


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
    chunk = min(chunk, length)

    def in_chunks(a: Array) -> Array:
        a = jnp.pad(a, [(0, 0), (0, -length % chunk)] + [(0, 0)] * (a.ndim - 2))
        return a.reshape(batch, -1, chunk, *a.shape[2:])

    def contract(spec: str, left: Array, right: Array | np.ndarray) -> Array:
        return jnp.einsum(spec, left, right, precision=EXACT)

    x, log_decay, write, read = map(in_chunks, (x, log_decay, write, read))
    until = np.tril(np.ones((chunk, chunk), np.float32))
    after = np.tril(until, -1)
    since_start = jnp.exp(contract("bcugr,tu->bctgr", log_decay, until))
    # Each span is summed by itself: a difference of running sums loses digits when decay is strong.
    spans = contract(
        "bcgrtu,us->bcgrts", jnp.moveaxis(log_decay, 2, -1)[..., None, :] * until, after
    )
    until_end = jnp.exp(contract("bcugr,us->bcsgr", log_decay, after))

    affinity = contract("bctgn,bcsgn->bcgts", read, write) * until
    within = contract("bcgrts,bcsgrp->bctgrp", affinity[:, :, :, None] * jnp.exp(spans), x)

    def carry_over(state: Array, chunk_summary: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, added = chunk_summary
        return decay[..., None, None] * state + added, state

    added = contract("bcsgrp,bcsgn->cbgrpn", x * until_end[..., None], write)
    state, entering = jax.lax.scan(carry_over, state, (since_start[:, :, -1].swapaxes(0, 1), added))
    y = within + contract("cbgrpn,bctgn->bctgrp", entering, read) * since_start[..., None]
    return state, y.reshape(batch, -1, *y.shape[3:])[:, :length]


def _log_uniform(low: float, high: float) -> Initializer:
    return lambda key, shape: jax.random.uniform(
        key, shape, minval=np.log(low), maxval=np.log(high)
    )


class Mamba(nn.Module):
    config: MambaConfig
    norm_eps: float

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "B T D"], state: MambaState | None, n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T D"], MambaState]:
        config = self.config
        batch, length, width = inputs.shape
        if state is None:
            state = MambaState.empty(config, batch)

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
        mixed, conv = self._convolve(unmixed.reshape(batch, length, -1), state.conv, n_valid)
        x, write, read = jnp.split(
            mixed.reshape(unmixed.shape), [inner, inner + config.state_size], axis=-1
        )
        x = x.reshape(*step.shape, config.head_dim)

        step = jax.nn.softplus(step + by_group("step_bias", heads, _log_uniform(1e-3, 1e-1)))
        step = jnp.clip(step, *config.step_limits)
        # A step of zero neither decays the state nor adds to it, so padding leaves no trace.
        step = jnp.where(length_mask(n_valid, length)[..., None, None], step, 0)
        log_decay = -step * jnp.exp(by_group("log_rate", heads, _log_uniform(1, 16)))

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
        return out(y.reshape(batch, length, -1)), MambaState(conv, ssm.reshape(state.ssm.shape))

    def _convolve(
        self, x: Float[Array, "B T C"], earlier: Float[Array, "B K-1 C"], n_valid: Int[Array, " B"]
    ) -> tuple[Float[Array, "B T C"], Float[Array, "B K-1 C"]]:
        length, channels = x.shape[1:]
        taps = self.config.conv_kernel
        init = nn.initializers.normal(0.3)
        kernel = parameter(self, "conv", (channels, taps), ("groups", None), init)
        rows = jnp.concatenate([earlier, x], axis=1)
        mixed = sum(rows[:, tap : tap + length] * kernel[:, tap] for tap in range(taps))
        if self.config.conv_bias:
            mixed += parameter(self, "conv_bias", (channels,), ("groups",), nn.initializers.zeros)
        return jax.nn.silu(mixed), take_window(rows, n_valid, taps - 1)
