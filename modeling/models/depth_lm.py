"""A language model whose head is a depth transformer, with a layer of its own for each codebook.

A row is a token followed by a frame's codes, which are zero in a row of text. At each position the
depth transformer is given the codes of the row that follows, as far as they are known. Each of its
layers attends over the whole sequence, and so has a KV cache of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.backbone import Backbone, BackboneState
from modeling.config import BackboneConfig, LMConfig
from modeling.layers.norms import RMSNorm
from modeling.ops.linear import Norm, normed
from modeling.weights import Dense, Embedding

DepthState = tuple[BackboneState, ...]
# From a codebook's index and its logits to its code in the following row.
Choose = Callable[[int, Float[Array, "B T V"]], Int[Array, "B T"]]


@dataclass(frozen=True)
class DepthConfig:
    """The sizes of the depth transformer."""

    layer: BackboneConfig
    codebooks: int
    values: int  # how many a code can take, in each codebook
    shared_layers: int  # these all read the first code, before any other is predicted
    backbone_codebooks: int  # how many codes after the first the backbone is given
    first_audio_token: int

    @property
    def layers(self) -> int:
        return self.shared_layers + self.codebooks - 1


class DepthLayer(nn.Module):
    """One layer of the depth transformer. It merges a code with the output of the layer below."""

    config: DepthConfig

    @nn.compact
    def __call__(
        self,
        below: Float[Array, "B T D"],
        code: Int[Array, "B T"],
        is_audio: Bool[Array, "B T"],
        extra: Float[Array, "B T D"] | float,
        state: BackboneState | None,
        n_valid: Int[Array, " B"] | None,
    ) -> tuple[Float[Array, "B T D"], BackboneState]:
        stack = self.config.layer
        codes = Embedding(self.config.values, stack.hidden_size, name="codes")
        embedded = codes(code) * is_audio[..., None] + extra
        gains = [
            RMSNorm(stack.norm_eps, name=name).weights(stack.hidden_size).gain
            for name in ("code_norm", "below_norm")
        ]
        pair = normed(_stack_pair(embedded, below), Norm(_stack_pair(*gains), stack.norm_eps))
        joined = pair.reshape(*below.shape[:2], -1)
        x = Dense(stack.hidden_size, (None, "embed"), name="merge")(joined)
        return Backbone(stack, name="backbone")(x, state, n_valid)


def _stack_pair(first: Float[Array, "*rows D"], second: Array) -> Float[Array, "*rows 2 D"]:
    """Stack two arrays by a select, which fuses: two norms are then one launch on a GPU."""
    return jnp.where(jnp.arange(2)[:, None] == 0, first[..., None, :], second[..., None, :])


class DepthTransformerLM(nn.Module):
    """A backbone that predicts a row's token, and a depth transformer for its later codes."""

    config: LMConfig
    depth: DepthConfig

    def setup(self) -> None:
        depth = self.depth
        width = self.config.backbone.hidden_size
        self.embedding = Embedding(self.config.vocab_size, width)
        self.codes = Embedding(depth.codebooks * depth.values, width)
        self.backbone = Backbone(self.config.backbone)
        # Only the end token and the first codebook can be sampled, in that order.
        self.head = Embedding(1 + depth.values, width)
        # The depth transformer's layers. Their parameters are stored under this name.
        self.floor = [DepthLayer(depth) for _ in range(depth.layers)]
        self.code_head = [
            Dense(depth.values, ("vocab", "embed")) for _ in range(depth.codebooks - 1)
        ]

    @nn.nowrap
    def is_audio(self, rows: Int[Array, "*rows 1+K"]) -> Bool[Array, "*rows"]:
        code = rows[..., 0] - self.depth.first_audio_token
        return (code >= 0) & (code < self.depth.values)

    def embed(self, rows: Int[Array, "*rows 1+K"]) -> Float[Array, "*rows D"]:
        """The token's embedding, joined in a row of audio by the codes that the backbone reads."""
        n_codes = self.depth.backbone_codebooks
        token = self.embedding(rows[..., 0])
        audio = (token + self._sum_codes(rows, 1, 1 + n_codes)) / (1 + n_codes) ** 0.5
        return jnp.where(self.is_audio(rows)[..., None], audio, token)

    def logits(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows 1+V"]:
        return self.head.logits(hidden)

    def run_depth(
        self,
        hidden: Float[Array, "B T D"],
        rows: Int[Array, "B T 1+K"],
        following: Int[Array, "B T 1+K"],
        state: DepthState | None = None,
        n_valid: Int[Array, " B"] | None = None,
        choose: Choose | None = None,
    ) -> tuple[Int[Array, "B T 1+K"], DepthState]:
        """Run the depth transformer. Returns the `following` rows and the layers' next state.

        With `choose`, the codes of `following` after its first are sampled on the way.
        """
        depth = self.depth
        # The first layer also gets those codes of the present row that the backbone did not read.
        unread_codes = self._sum_codes(rows, 1 + depth.backbone_codebooks, depth.codebooks)
        unread_codes *= self.is_audio(rows)[..., None]
        columns = list(jnp.unstack(following, axis=-1))
        is_audio = self.is_audio(following)
        next_state = []
        for index, layer in enumerate(self.floor):
            book = max(index - depth.shared_layers, 0)
            hidden, layer_state = layer(
                hidden,
                code=columns[1 + book],
                is_audio=is_audio,
                extra=unread_codes if index == 0 else 0.0,
                state=state[index] if state else None,
                n_valid=n_valid,
            )
            next_state.append(layer_state)
            self.sow("intermediates", "floor_out", hidden)
            if choose and index >= depth.shared_layers:
                columns[2 + book] = choose(book + 1, self.code_head[book](hidden))
        return jnp.stack(columns, axis=-1), tuple(next_state)

    def __call__(
        self, rows: Int[Array, "B T 1+K"]
    ) -> tuple[Float[Array, "B T-1 1+V"], Float[Array, "B T-1 K-1 V"]]:
        hidden, _ = self.backbone(self.embed(rows))
        return self.forced(hidden[:, :-1], rows)

    def forced(
        self, hidden: Float[Array, "B T-1 D"], rows: Int[Array, "B T 1+K"]
    ) -> tuple[Float[Array, "B T-1 1+V"], Float[Array, "B T-1 K-1 V"]]:
        """The teacher-forced logits of each next row's token, and of its later codes."""
        code_logits = []

        def choose_true_code(book: int, logits: Float[Array, "B T V"]) -> Int[Array, "B T"]:
            code_logits.append(logits)
            return rows[:, 1:, 1 + book]

        self.run_depth(hidden, rows[:, :-1], rows[:, 1:], choose=choose_true_code)
        return self.logits(hidden), jnp.stack(code_logits, axis=2)

    def _sum_codes(
        self, rows: Int[Array, "*rows 1+K"], first: int, end: int
    ) -> Float[Array, "*rows D"]:
        """The sum of the embeddings of each row's codes from `first` up to `end`."""
        offsets = self.depth.values * jnp.arange(first, end)
        return self.codes(rows[..., 1 + first : 1 + end] + offsets).sum(-2)
