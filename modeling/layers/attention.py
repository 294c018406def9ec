"""Attention layers: causal over a KV cache, and bidirectional."""

from dataclasses import replace
from functools import partial
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from modeling.axes import RULES
from modeling.config import AttentionConfig
from modeling.layers.norms import RMSNorm
from modeling.ops.attention import (
    KVCache,
    Projected,
    attend,
    attend_unmasked,
    bidirectional_attention,
    causal_attention,
    causal_mask,
    positioned,
)
from modeling.ops.linear import Linear, Norm, input_dtype, project
from modeling.weights import Dense


class Attention(nn.Module):
    """Causal grouped-query attention, over a KV cache if it is given one."""

    config: AttentionConfig
    norm_eps: float
    devices_per_kv_head: int = 0  # on a mesh that has more devices than KV heads

    @property
    def units(self) -> dict[str, int]:
        """How many indivisible parts each sharded axis has."""
        return {"heads": self.config.heads, "kv_heads": self.config.kv_heads}

    @nn.nowrap
    def divided(self, count: int) -> Self | None:
        """Return the layer that each of `count` devices runs, or None if it cannot be split so."""
        heads = self.config.heads // count
        kv_heads = self.config.kv_heads
        if kv_heads % count == 0:
            return self.clone(config=replace(self.config, heads=heads, kv_heads=kv_heads // count))
        if count % kv_heads == 0:
            config = replace(self.config, heads=heads * kv_heads)
            return self.clone(config=config, devices_per_kv_head=count // kv_heads)
        return None

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        cache: KVCache | None = None,
        places: Int[Array, "B T"] | None = None,
        positions: Int[Array, "B T"] | None = None,
        norm: Norm | None = None,
        residual: Float[Array, "B T D"] | None = None,
    ) -> tuple[Float[Array, "B T D"], KVCache]:
        """Return the layer's output and the cache with the new keys and values.

        `places` are where the inputs go in the cache, and `positions` are what RoPE sees.
        """
        config = self.config
        if places is None:
            places = jnp.indices(x.shape[:2])[1]
        if positions is None:
            positions = places

        projected = self._project(x, norm)
        if self.devices_per_kv_head:  # the cache is whole, so these queries try every KV head
            repeat = partial(jnp.tile, reps=(config.kv_heads, 1))
            queries, gate = jax.tree.map(repeat, (projected.queries, projected.gate))
            projected = projected._replace(queries=queries, gate=gate)
        query_norm = self._head_norm("query_norm")
        key_norm = self._head_norm("key_norm")
        mixed, cache = causal_attention(
            projected, cache, places, positions, (query_norm, key_norm), config=config
        )
        if self.devices_per_kv_head:
            kv_head = jax.lax.axis_index(RULES["heads"]) // self.devices_per_kv_head
            mixed = mixed.reshape(*x.shape[:2], config.kv_heads, -1)[:, :, kv_head]

        if self.is_mutable_collection("intermediates"):
            queries = positioned(projected.queries, positions, config.rotary, query_norm)
            visible = causal_mask(places, cache.keys.shape[2], config.window)
            _, weights = attend(queries, cache, visible)
            self.sow("intermediates", "attention", weights)
        out = Dense(x.shape[-1], ("embed", "heads"), "out" in config.biased, name="out")
        return out(mixed, residual), cache

    @nn.nowrap
    def _project(self, x: Float[Array, "B T D"], norm: Norm | None) -> Projected:
        """Return the queries, keys, values and any gate, from one fused operation."""
        config = self.config
        batch, length, width = x.shape
        axes = {"query": "heads", "key": "kv_heads", "value": "kv_heads"}
        if config.gated:
            axes["gate"] = "heads"
        layers = []
        for name, axis in axes.items():
            features = self.units[axis] * config.head_dim
            dense = Dense(features, (axis, "embed"), bias=name in config.biased, name=name)
            layers.append(dense.weights(width))
        outputs = project(x, layers, norm)
        return Projected(*(y.reshape(batch, length, -1, config.head_dim) for y in outputs))

    @nn.nowrap
    def _head_norm(self, name: str) -> Norm | None:
        if not self.config.qk_norm:
            return None
        return RMSNorm(self.norm_eps, name=name).weights(self.config.head_dim)


class OpenAttention(nn.Module):
    """Attention over a whole sequence: the layer's own input, or an encoder's output."""

    config: AttentionConfig
    kv_dtype: str = "float32"

    def setup(self) -> None:
        width = self.config.heads * self.config.head_dim
        biased = self.config.biased
        self.query = Dense(width, ("heads", "embed"), "query" in biased)
        self.key = Dense(width, ("heads", "embed"), "key" in biased)
        self.value = Dense(width, ("heads", "embed"), "value" in biased)
        self.out = Dense(width, ("embed", "heads"), "out" in biased)

    def remember(self, x: Float[Array, "B S D"]) -> KVCache:
        """Return the keys and values of `x`, for queries to attend to."""
        keys = self._rotate(self._split_heads(self.key(x)))
        values = self._split_heads(self.value(x))
        return KVCache.of(keys.astype(self.kv_dtype), values.astype(self.kv_dtype))

    def __call__(
        self,
        x: Float[Array, "B T D"],
        memory: KVCache | None = None,
        visible: Bool[Array, "B 1 S"] | None = None,
        bias: Float[Array, "B H T S"] | None = None,
    ) -> Float[Array, "B T D"]:
        queries = self._rotate(self._split_heads(self.query(x)))
        if memory is None:
            memory = self.remember(x)
        mixed, weights = attend(queries, memory, visible, bias=bias)
        self.sow("intermediates", "attention", weights)
        return self.out(mixed)

    def fused(self, x: Float[Array, "B T D"], implementation: str) -> Float[Array, "B T D"]:
        """Run self-attention by an implementation of `jax.nn.dot_product_attention`."""
        queries = self._rotate(self._split_heads(self.query(x)))
        return self.out(attend_unmasked(queries, self.remember(x), implementation))

    def mixed(self, x: Float[Array, "B T D"], norm: Norm) -> tuple[Float[Array, "B T D"], Linear]:
        """Return self-attention up to the output layer, and that layer, for fusing."""
        width = x.shape[-1]
        layers = [dense.weights(width) for dense in (self.query, self.key, self.value)]
        projected = Projected(*map(self._split_heads, project(x, layers, norm)))
        out = self.out.weights(width)
        dtype = input_dtype(out.weight)
        return bidirectional_attention(projected, rotary=self.config.rotary, dtype=dtype), out

    def _split_heads(self, x: Float[Array, "B T D"]) -> Float[Array, "B T heads head_dim"]:
        return x.reshape(*x.shape[:2], self.config.heads, -1)

    def _rotate(self, x: Float[Array, "B T H D"]) -> Float[Array, "B T H D"]:
        return positioned(x, jnp.arange(x.shape[1])[None], self.config.rotary)
