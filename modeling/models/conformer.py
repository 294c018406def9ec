"""w2v-BERT 2.0: Conformer layers with Shaw's relative positions and causal convolutions."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.config import MLPConfig
from modeling.layers.convolution import Conv
from modeling.layers.mlp import MLP
from modeling.layers.norms import LayerNorm
from modeling.ops.attention import KVCache, attend
from modeling.ops.matmul import matmul
from modeling.sequences import length_mask
from modeling.weights import Dense, parameter

UNSHARDED = (None, None)


@dataclass(frozen=True)
class ConformerConfig:
    """The sizes of w2v-BERT."""

    hidden_size: int
    num_layers: int
    heads: int
    mlp_width: int
    taps: int
    reach: tuple[int, int]  # the distances to the left and to the right that have an embedding


class ConformerLayer(nn.Module):
    """Attention and a convolution, between two half-weighted feed-forward networks."""

    config: ConformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], visible: Bool[Array, "B 1 T"]
    ) -> Float[Array, "B T D"]:
        mlp = MLPConfig(self.config.mlp_width, gated=False, bias=True)
        x += MLP(mlp, name="first")(LayerNorm(name="first_norm")(x)) / 2
        x += self._attend(LayerNorm(name="attention_norm")(x), visible)
        x += self._convolve(LayerNorm(name="conv_norm")(x))
        x += MLP(mlp, name="second")(LayerNorm(name="second_norm")(x)) / 2
        return LayerNorm(name="norm")(x)

    @nn.nowrap
    def _attend(
        self, x: Float[Array, "B T D"], visible: Bool[Array, "B 1 T"]
    ) -> Float[Array, "B T D"]:
        """Self-attention, biased by each query's product with an embedding of the distance."""
        batch, length, width = x.shape
        by_head = (batch, length, self.config.heads, -1)
        queries, keys, values = (
            Dense(width, UNSHARDED, bias=True, name=name)(x).reshape(by_head)
            for name in ("query", "key", "value")
        )
        left, right = self.config.reach
        head_dim = queries.shape[-1]
        places = jnp.arange(length)
        shape = (left + right + 1, head_dim)
        table = parameter(self, "distances", shape, UNSHARDED, nn.initializers.normal())
        by_distance = matmul(queries, table).swapaxes(1, 2) * head_dim**-0.5
        distances = jnp.clip(places - places[:, None], -left, right) + left
        bias = by_distance[:, :, places[:, None], distances]
        mixed, _ = attend(queries, KVCache.of(keys, values), visible, bias=bias)
        return Dense(width, UNSHARDED, bias=True, name="out")(mixed)

    @nn.nowrap
    def _convolve(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        width = x.shape[-1]
        taps = self.config.taps
        x = jax.nn.glu(Conv(2 * width, 1, bias=False, name="expand")(x))
        x = Conv(width, taps, groups=width, bias=False, causal=True, name="depthwise")(x)
        x = jax.nn.silu(LayerNorm(name="depthwise_norm")(x))
        return Conv(width, 1, bias=False, name="mix")(x)


class Conformer(nn.Module):
    """The stack of Conformer layers, from input features to hidden states."""

    config: ConformerConfig

    @nn.compact
    def __call__(
        self, features: Float[Array, "B T F"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T D"]:
        x = LayerNorm(name="in_norm")(features)
        x = Dense(self.config.hidden_size, UNSHARDED, bias=True, name="in")(x)
        visible = length_mask(n_valid, x.shape[1])[:, None]
        for index in range(self.config.num_layers):
            x = ConformerLayer(self.config, name=f"layer_{index}")(x, visible)
        return x
