"""A causal transformer that turns one scalar-quantized code into one frame of samples."""

import math
from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from modeling.backbone import Backbone, BackboneState
from modeling.config import BackboneConfig
from modeling.sequences import append, take_window, zero_padding
from modeling.weights import Dense, parameter


@dataclass(frozen=True)
class CausalDecoderConfig:
    """The decoder's sizes. `levels` are those of the scalar quantizer (FSQ), one for each digit."""

    backbone: BackboneConfig
    levels: tuple[int, ...]
    code_width: int
    lookahead: int
    hop: int
    sample_rate: int

    @property
    def codebook_size(self) -> int:
        return math.prod(self.levels)

    @property
    def codebooks(self) -> int:
        return 1


class CausalDecoderState(struct.PyTreeNode):
    """The transformer's state, and the frames that it has not read yet."""

    backbone: BackboneState
    # The newest frames, which wait for their lookahead. Only the first `n_waiting` count.
    waiting: Float[Array, "B lookahead D"]
    n_waiting: Int[Array, " B"]


class CausalDecoder(nn.Module):
    """Decodes codes to samples, as a `Codec`."""

    config: CausalDecoderConfig
    tolerates_tf32: ClassVar[bool] = True

    def setup(self) -> None:
        width = self.config.backbone.hidden_size
        axes = (None, None)
        self.code_in = Dense(self.config.code_width, axes, bias=True)
        self.code_out = Dense(width, axes)
        self.lookahead_out = Dense(width, axes)
        self.backbone = Backbone(self.config.backbone)
        self.head = Dense(self.config.hop, axes)
        if self.config.lookahead:
            shape = (width, self.config.lookahead + 1)
            init = nn.initializers.normal(0.4)
            self.lookahead_conv = parameter(self, "lookahead_conv", shape, axes, init)

    def __call__(
        self, frames: Int[Array, "B T 1"], positions: Int[Array, "B T"] | None = None
    ) -> Float[Array, "B T*hop"]:
        """Decode whole clips of equal length in one pass."""
        x = jnp.pad(self._embed(frames), ((0, 0), (0, self.config.lookahead), (0, 0)))
        hidden, _ = self.backbone(self._look_ahead(x), positions=positions)
        return self._samples(hidden)

    @nn.nowrap
    def init_state(self, slots: int, capacity: int) -> CausalDecoderState:
        config = self.config
        return CausalDecoderState(
            BackboneState.empty(config.backbone, slots, capacity),
            waiting=jnp.zeros((slots, config.lookahead, config.backbone.hidden_size), jnp.float32),
            n_waiting=jnp.zeros(slots, jnp.int32),
        )

    def push(
        self,
        state: CausalDecoderState,
        frames: Int[Array, "B T 1"],
        n_valid: Int[Array, " B"],
        final: Bool[Array, " B"],
    ) -> tuple[CausalDecoderState, Float[Array, "B samples"], Int[Array, " B"]]:
        lookahead = self.config.lookahead
        queue = append(state.waiting, state.n_waiting, self._embed(frames))
        n_queued = state.n_waiting + n_valid
        # Past the last frame the input is zero, which is the embedding of no code.
        x = jnp.pad(zero_padding(queue, n_queued), ((0, 0), (0, lookahead), (0, 0)))

        n_ready = jnp.where(final, n_queued, jnp.maximum(n_queued - lookahead, 0))
        hidden, backbone = self.backbone(self._look_ahead(x), state.backbone, n_ready)
        waiting = take_window(x, n_ready, lookahead)
        state = CausalDecoderState(backbone, waiting, n_queued - n_ready)
        return state, self._samples(hidden), n_ready * self.config.hop

    def _embed(self, frames: Int[Array, "B T 1"]) -> Float[Array, "B T D"]:
        """Split each code into its digits, scale those to [-1, 1] and project them."""
        levels = np.asarray(self.config.levels)
        place_values = np.cumprod(levels) // levels
        digits = frames // place_values % levels
        return self.code_out(self.code_in(2 * digits / (levels - 1) - 1))

    def _look_ahead(self, x: Float[Array, "B T+lookahead D"]) -> Float[Array, "B T D"]:
        """Mix into each frame the `lookahead` frames that follow it."""
        if not self.config.lookahead:
            return x
        length = x.shape[1] - self.config.lookahead
        taps = range(self.config.lookahead + 1)
        ahead = sum(x[:, tap : tap + length] * self.lookahead_conv[:, tap] for tap in taps)
        return x[:, :length] + self.lookahead_out(jax.nn.silu(ahead))

    def _samples(self, hidden: Float[Array, "B T D"]) -> Float[Array, "B T*hop"]:
        return jnp.tanh(self.head(hidden)).reshape(len(hidden), -1)
