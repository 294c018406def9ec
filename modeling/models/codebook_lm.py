"""A language model whose positions are text tokens or rows of codes, and which predicts rows."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling.backbone import Backbone
from modeling.config import LMConfig
from modeling.weights import Embedding

NO_CODE = -1


class CodebookLM(nn.Module):
    """A backbone with an embedding and a head for each codebook.

    A text position is a row that holds its token, followed by `NO_CODE`.
    """

    config: LMConfig
    codebooks: int
    values: int  # how many a code can take, in each codebook

    def setup(self) -> None:
        width = self.config.backbone.hidden_size
        self.embedding = Embedding(self.config.vocab_size, width)
        self.codes = Embedding(self.codebooks * self.values, width)
        self.backbone = Backbone(self.config.backbone)
        if not self.config.tied_head:
            self.head = Embedding(self.codebooks * self.values, width)

    def embed(self, rows: Int[Array, "*rows K"]) -> Float[Array, "*rows D"]:
        """The token's embedding for a row of text, and otherwise the sum of the codes'."""
        is_text = rows[..., -1:] == NO_CODE
        codes = jnp.where(is_text, 0, rows) + self.values * jnp.arange(self.codebooks)
        return jnp.where(is_text, self.embedding(rows[..., 0]), self.codes(codes).sum(axis=-2))

    def logits(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows K V"]:
        head = self.codes if self.config.tied_head else self.head
        logits = head.logits(hidden)
        return logits.reshape(*hidden.shape[:-1], self.codebooks, self.values)

    def __call__(self, rows: Int[Array, "B T K"]) -> Float[Array, "B T K V"]:
        hidden, _ = self.backbone(self.embed(rows))
        return self.logits(hidden)
