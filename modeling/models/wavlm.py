"""WavLM with an x-vector head: HuBERT with a gated relative position bias, and then a TDNN."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.models.hubert import HubertConfig, HubertLayer, embed_audio
from modeling.sequences import length_mask
from modeling.weights import Dense, parameter

WHOLE = (None, None)


@dataclass(frozen=True)
class XVectorConfig:
    encoder: HubertConfig
    buckets: int
    max_distance: int
    weighs_layers: bool
    tdnn: tuple[tuple[int, int, int], ...]  # each layer's width, taps and dilation
    embedding_size: int


def distance_buckets(length: int, config: XVectorConfig) -> Int[np.ndarray, " 2*length-1"]:
    """T5's buckets, for each distance from `1 - length` to `length - 1`."""
    distances, half, exact = np.arange(1 - length, length), config.buckets // 2, config.buckets // 4
    ratios = np.maximum(abs(distances), exact).astype(np.float32) / exact
    far = exact + np.log(ratios) / math.log(config.max_distance / exact) * (half - exact)
    size = np.where(abs(distances) < exact, abs(distances), np.minimum(far.astype(int), half - 1))
    return size + half * (distances > 0)


class PositionGate(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B H T 1"]:
        by_head = x.reshape(*x.shape[:2], self.heads, -1)
        sums = Dense(8, WHOLE, bias=True, name="linear")(by_head).reshape(*by_head.shape[:3], 2, 4)
        update, reset = jnp.unstack(jax.nn.sigmoid(sums.sum(axis=-1)), axis=-1)
        gain = parameter(self, "gain", (self.heads,), (None,), nn.initializers.ones)
        return (update * (reset * gain - 1) + 2).swapaxes(1, 2)[..., None]


class XVector(nn.Module):
    config: XVectorConfig

    @nn.compact
    def __call__(
        self, audio: Float[Array, "B samples"], n_valid: Int[Array, " B"]
    ) -> Float[Array, "B E"]:
        config, encoder = self.config, self.config.encoder
        x, n_valid = embed_audio(encoder, audio, n_valid)
        length, places = x.shape[1], jnp.arange(x.shape[1])
        shape = (config.buckets, encoder.heads)
        table = parameter(self, "position_bias", shape, WHOLE, nn.initializers.normal())
        bias = table[distance_buckets(length, config)].T[:, places - places[:, None] + length - 1]
        states, visible = [x], length_mask(n_valid, length)[:, None]
        for index in range(encoder.num_layers):
            gate = PositionGate(encoder.heads, name=f"gate_{index}")(x)
            states.append(x := HubertLayer(encoder, name=f"layer_{index}")(x, visible, gate * bias))
        if config.weighs_layers:
            logits = parameter(self, "layer_weights", (len(states),), (None,), nn.initializers.ones)
            x = jnp.sum(jnp.stack(states, axis=-1) * jax.nn.softmax(logits), axis=-1)

        x = Dense(config.tdnn[0][0], WHOLE, bias=True, name="projector")(x)
        for index, (width, taps, dilation) in enumerate(config.tdnn):
            reach = (taps - 1) * dilation
            length, n_valid = length - reach, n_valid - reach
            context = jnp.concatenate([x[:, n * dilation :][:, :length] for n in range(taps)], -1)
            x = jax.nn.relu(Dense(width, WHOLE, bias=True, name=f"tdnn_{index}")(context))
        counts = length_mask(n_valid, x.shape[1])[..., None]
        moments = [x.mean(axis=1, where=counts), x.std(axis=1, ddof=1, where=counts)]
        return Dense(config.embedding_size, WHOLE, bias=True, name="out")(jnp.hstack(moments))
