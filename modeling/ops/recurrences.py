"""What the recurrent mixers share: their state, their short convolution and their decay."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from modeling.config import RecurrentConfig
from modeling.ops.matmul import EXACT, cache_matmul
from modeling.sequences import take_window


class RecurrentState(struct.PyTreeNode):
    """The convolution's last inputs, and each head's state."""

    conv: Float[Array, "B kernel-1 channels"]
    ssm: Float[Array, "B heads P N"]

    @classmethod
    def empty(cls, config: RecurrentConfig, batch: int) -> Self:
        channels = config.groups * config.group_conv_width
        return cls(
            conv=jnp.zeros((batch, config.conv_kernel - 1, channels), jnp.float32),
            ssm=jnp.zeros((batch, config.heads, config.head_dim, config.state_size), jnp.float32),
        )


class RecurrentWeights(NamedTuple):
    """The parameters of the short convolution and of each head's decay."""

    conv: Float[Array, "channels taps"]
    conv_bias: Float[Array, " channels"] | None
    step_bias: Float[Array, " heads"]
    log_rate: Float[Array, " heads"]


def short_convolution(
    x: Float[Array, "B T C"],
    past_inputs: Float[Array, "B K-1 C"],
    n_valid: Int[Array, " B"],
    weights: RecurrentWeights,
) -> tuple[Float[Array, "B T C"], Float[Array, "B K-1 C"]]:
    """A causal depthwise convolution and SiLU. Also returns the inputs that the next call needs."""
    length = x.shape[1]
    taps = weights.conv.shape[1]
    rows = jnp.concatenate([past_inputs, x], axis=1)
    mixed = sum(rows[:, tap : tap + length] * weights.conv[:, tap] for tap in range(taps))
    if weights.conv_bias is not None:
        mixed += weights.conv_bias
    return jax.nn.silu(mixed), take_window(rows, n_valid, taps - 1)


def contract(spec: str, left: Array, right: Array | np.ndarray) -> Array:
    """An einsum of two operands at full float32 precision."""
    return jnp.einsum(spec, left, right, precision=EXACT)


def read_out(
    state: Float[Array, "B G R P N"], query: Float[Array, "B 1 G N"]
) -> Float[Array, "B G R P"]:
    """Each head's state times its group's query."""
    batch, groups, heads, size, _ = state.shape
    entries = state.reshape(batch, groups, heads * size, -1)
    filled = jnp.full(batch, heads * size)
    return cache_matmul(query.swapaxes(1, 2), entries, filled).reshape(state.shape[:-1])


def in_chunks(x: Float[Array, "B T ..."], chunk: int) -> Float[Array, "B chunks chunk ..."]:
    """Split the time axis into chunks, padding the last one with zeros."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunk)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(len(x), -1, chunk, *x.shape[2:])


class Decays(NamedTuple):
    """What is left of a state within each chunk, for G groups of R heads."""

    since_start: Float[Array, "B chunks T G R"]
    until_end: Float[Array, "B chunks T G R"]
    between: Float[Array, "B chunks G R T S"]  # from step S to step T, and 0 if S is later


def decays_within(log_decay: Float[Array, "B chunks T G R"]) -> Decays:
    """The decays within each chunk, from the logarithm of each step's."""
    # Masks of where the column's step lies, seen from the row's.
    at_or_before = np.tri(log_decay.shape[2], dtype=np.float32)
    before = np.tril(at_or_before, -1)
    # Each span is summed by itself: a difference of running sums loses digits when decay is strong.
    masked = jnp.moveaxis(log_decay, 2, -1)[..., None, :] * at_or_before
    return Decays(
        since_start=jnp.exp(contract("bcugr,tu->bctgr", log_decay, at_or_before)),
        until_end=jnp.exp(contract("bcugr,us->bcsgr", log_decay, before)),
        between=jnp.exp(contract("bcgrtu,us->bcgrts", masked, before)) * at_or_before,
    )
