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
    config: AttentionConfig
    norm_eps: float
    devices_per_kv_head: int = 0  # on a mesh that has more devices than KV heads

    @property
    def units(self) -> dict[str, int]:
        return {"heads": self.config.heads, "kv_heads": self.config.kv_heads}

    @nn.nowrap
    def divided(self, count: int) -> Self | None:
        heads, kv_heads = self.config.heads // count, self.config.kv_heads
        if kv_heads % count == 0:
            return self.clone(config=replace(self.config, heads=heads, kv_heads=kv_heads // count))
        config = replace(self.config, heads=heads * kv_heads)
        return (
            None
            if count % kv_heads
            else self.clone(config=config, devices_per_kv_head=count // kv_heads)
        )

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
        """`places` are where the inputs go in the cache, and `positions` what RoPE sees."""
        config, width = self.config, x.shape[-1]
        places = jnp.indices(x.shape[:2])[1] if places is None else places
        positions = places if positions is None else positions
        axes = {"query": "heads", "key": "kv_heads", "value": "kv_heads"}
        layers = [
            Dense(
                getattr(config, axis) * config.head_dim,
                (axis, "embed"),
                name in config.biased,
                name=name,
            ).weights(width)
            for name, axis in (axes | {"gate": "heads"} if config.gated else axes).items()
        ]
        by_head = (*x.shape[:2], -1, config.head_dim)
        projected = Projected(*(y.reshape(by_head) for y in project(x, layers, norm)))
        if self.devices_per_kv_head:  # the cache is whole, so these queries try every KV head
            repeat = partial(jnp.tile, reps=(config.kv_heads, 1))
            queries, gate = jax.tree.map(repeat, (projected.queries, projected.gate))
            projected = projected._replace(queries=queries, gate=gate)
        query_norm, key_norm = (
            RMSNorm(self.norm_eps, name=name).weights(config.head_dim) if config.qk_norm else None
            for name in ("query_norm", "key_norm")
        )
        mixed, cache = causal_attention(
            projected, cache, places, positions, (query_norm, key_norm), config=config
        )
        if self.devices_per_kv_head:
            own = jax.lax.axis_index(RULES["heads"]) // self.devices_per_kv_head
            mixed = mixed.reshape(*x.shape[:2], config.kv_heads, -1)[:, :, own]
        if self.is_mutable_collection("intermediates"):
            queries = positioned(projected.queries, positions, config.rotary, query_norm)
            visible = causal_mask(places, cache.keys.shape[2], config.window)
            self.sow("intermediates", "attention", attend(queries, cache, visible)[1])
        out = Dense(width, ("embed", "heads"), "out" in config.biased, name="out")
        return out(mixed, residual), cache


class OpenAttention(nn.Module):
    """Attention over a whole sequence: the layer's own input, or an encoder's output."""

    config: AttentionConfig
    kv_dtype: str = "float32"

    def setup(self) -> None:
        width, biased = self.config.heads * self.config.head_dim, self.config.biased
        self.query = Dense(width, ("heads", "embed"), "query" in biased)
        self.key = Dense(width, ("heads", "embed"), "key" in biased)
        self.value = Dense(width, ("heads", "embed"), "value" in biased)
        self.out = Dense(width, ("embed", "heads"), "out" in biased)

    def remember(self, x: Float[Array, "B S D"]) -> KVCache:
        keys, values = self._rotated(self._by_head(self.key(x))), self._by_head(self.value(x))
        return KVCache.of(keys.astype(self.kv_dtype), values.astype(self.kv_dtype))

    def __call__(
        self,
        x: Float[Array, "B T D"],
        memory: KVCache | None = None,
        visible: Bool[Array, "B 1 S"] | None = None,
        bias: Float[Array, "B H T S"] | None = None,
    ) -> Float[Array, "B T D"]:
        queries = self._rotated(self._by_head(self.query(x)))
        mixed, weights = attend(queries, memory or self.remember(x), visible, bias=bias)
        self.sow("intermediates", "attention", weights)
        return self.out(mixed)

    def fused(self, x: Float[Array, "B T D"], implementation: str) -> Float[Array, "B T D"]:
        """Self-attention by an implementation of `jax.nn.dot_product_attention`."""
        queries = self._rotated(self._by_head(self.query(x)))
        return self.out(attend_unmasked(queries, self.remember(x), implementation))

    def mixed(self, x: Float[Array, "B T D"], norm: Norm) -> tuple[Float[Array, "B T D"], Linear]:
        """Self-attention up to the output layer, and that layer, for an operation to fuse."""
        width = x.shape[-1]
        layers = [own.weights(width) for own in (self.query, self.key, self.value)]
        projected = Projected(*map(self._by_head, project(x, layers, norm)))
        out = self.out.weights(width)
        dtype = input_dtype(out.weight)
        return bidirectional_attention(projected, rotary=self.config.rotary, dtype=dtype), out

    def _by_head(self, x: Float[Array, "B T D"]) -> Float[Array, "B T heads head_dim"]:
        return x.reshape(*x.shape[:2], self.config.heads, -1)

    def _rotated(self, x: Float[Array, "B T H D"]) -> Float[Array, "B T H D"]:
        return positioned(x, jnp.arange(x.shape[1])[None], self.config.rotary)
