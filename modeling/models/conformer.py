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

WHOLE = (None, None)


@dataclass(frozen=True)
class ConformerConfig:
    hidden_size: int
    num_layers: int
    heads: int
    mlp_width: int
    taps: int
    reach: tuple[int, int]  # the distances to the left and to the right that have an embedding


class ConformerLayer(nn.Module):
    config: ConformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], visible: Bool[Array, "B 1 T"]
    ) -> Float[Array, "B T D"]:
        config, (batch, length, width) = self.config, x.shape
        mlp = MLPConfig(config.mlp_width, gated=False, bias=True)
        x += MLP(mlp, name="first")(LayerNorm(name="first_norm")(x)) / 2

        y, (left, right) = LayerNorm(name="attention_norm")(x), config.reach
        queries, keys, values = (
            Dense(width, WHOLE, bias=True, name=name)(y).reshape(batch, length, config.heads, -1)
            for name in ("query", "key", "value")
        )
        shape, places = (left + right + 1, queries.shape[-1]), jnp.arange(length)
        table = parameter(self, "distances", shape, WHOLE, nn.initializers.normal())
        by_distance = matmul(queries, table).swapaxes(1, 2) * shape[1] ** -0.5
        distances = jnp.clip(places - places[:, None], -left, right) + left
        bias = by_distance[:, :, places[:, None], distances]
        y, _ = attend(queries, KVCache.of(keys, values), visible, bias=bias)
        x += Dense(width, WHOLE, bias=True, name="out")(y)

        y = Conv(2 * width, 1, bias=False, name="expand")(LayerNorm(name="conv_norm")(x))
        depthwise = Conv(
            width, config.taps, groups=width, bias=False, causal=True, name="depthwise"
        )
        y = jax.nn.silu(LayerNorm(name="depthwise_norm")(depthwise(jax.nn.glu(y))))
        x += Conv(width, 1, bias=False, name="mix")(y)

        x += MLP(mlp, name="second")(LayerNorm(name="second_norm")(x)) / 2
        return LayerNorm(name="norm")(x)


class Conformer(nn.Module):
    config: ConformerConfig

    @nn.compact
    def __call__(
        self, features: Float[Array, "B T F"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B T D"]:
        x = LayerNorm(name="in_norm")(features)
        x = Dense(self.config.hidden_size, WHOLE, bias=True, name="in")(x)
        visible = length_mask(n_valid, x.shape[1])[:, None]
        for index in range(self.config.num_layers):
            x = ConformerLayer(self.config, name=f"layer_{index}")(x, visible)
        return x
