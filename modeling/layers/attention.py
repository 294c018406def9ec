"""Attention with grouped keys and values, over a cache in which rows differ in length."""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from modeling.config import AttentionConfig
from modeling.layers.norms import RMSNorm
from modeling.layers.rotary import rotate
from modeling.products import cache_product
from modeling.weights import Dense


class KVCache(struct.PyTreeNode):
    keys: Float[Array, "B KV capacity D"]
    values: Float[Array, "B KV capacity D"]

    @classmethod
    def empty(cls, config: AttentionConfig, batch: int, capacity: int, dtype: DTypeLike) -> Self:
        shape = (batch, config.kv_heads, capacity, config.head_dim)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @classmethod
    def of(cls, keys: Float[Array, "B T KV D"], values: Float[Array, "B T KV D"]) -> Self:
        return cls(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def written(self, new: Self, places: Int[Array, "B T"]) -> Self:
        """A copy with `new` at `places`. Only padding may lie past the capacity: it is dropped."""

        def write(head: Array, entries: Array, at: Array) -> Array:
            return head.at[at].set(entries.astype(head.dtype), mode="drop", unique_indices=True)

        # Given one index for all heads, XLA would copy a lone row's cache at every step.
        by_head = jnp.broadcast_to(places[:, None], new.keys.shape[:3])
        write_all = jax.vmap(jax.vmap(write))
        return jax.tree.map(lambda old, entries: write_all(old, entries, by_head), self, new)


def attend(
    queries: Float[Array, "B T H D"],
    memory: KVCache,
    visible: Bool[Array, "B queries S"] | None = None,
    filled: Int[Array, " B"] | None = None,
) -> tuple[Float[Array, "B T H*D"], Float[Array, "B H T S"]]:
    """Scaled dot-product attention: the mixed values, and the weights that mixed them.

    `visible` has a row for each query, or one for all. Nothing past `filled` may be visible.
    """
    batch, length, heads, head_dim = queries.shape
    kv_heads = memory.keys.shape[1]
    # Queries that share a KV head become rows of one product, so the cache is read once.
    grouped = queries.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim) * head_dim**-0.5
    scores = cache_product(grouped, memory.keys, filled).reshape(batch, heads, length, -1)
    if visible is not None:
        scores = jnp.where(visible[:, None], scores, -1e30)
    weights = jax.nn.softmax(scores, axis=-1)
    shares = weights.reshape(*grouped.shape[:3], -1)
    mixed = cache_product(shares, memory.values, filled, mixes=True)
    mixed = mixed.reshape(batch, heads, length, head_dim).swapaxes(1, 2)
    return mixed.reshape(batch, length, -1), weights


def causal_mask(
    places: Int[Array, "B T"], capacity: int, window: int | None = None
) -> Bool[Array, "B T capacity"]:
    distance = places[:, :, None] - jnp.arange(capacity)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def attend_fused(
    queries: Float[Array, "B T H D"],
    cache: KVCache,
    places: Int[Array, "B T"],
    window: int | None,
    implementation: Any,
) -> Float[Array, "B T H*D"]:
    """Causal attention by a library's kernel, which never forms the weights."""
    batch, length, _, head_dim = queries.shape
    kv_heads, capacity = cache.keys.shape[1:3]
    # With each KV head as a batch row of its own, the cache is already in the library's layout.
    keys, values = (x.reshape(-1, capacity, 1, head_dim) for x in (cache.keys, cache.values))
    grouped = queries.reshape(batch, length, kv_heads, -1, head_dim).swapaxes(1, 2)
    places = jnp.repeat(places, kv_heads, axis=0)
    visible: dict[str, Any]
    if length == 1 and window is None:  # only the part of the cache that is filled is read
        visible = {"key_value_seq_lengths": jnp.minimum(places[:, 0] + 1, capacity)}
    else:
        visible = {"mask": causal_mask(places, capacity, window)[:, None]}
    mixed = jax.nn.dot_product_attention(
        jax.lax.collapse(grouped, 0, 2).astype(keys.dtype),
        keys,
        values,
        implementation=implementation,
        **visible,
    )
    mixed = mixed.reshape(grouped.shape).swapaxes(1, 2)
    return mixed.reshape(batch, length, -1).astype(jnp.float32)


class Attention(nn.Module):
    config: AttentionConfig
    norm_eps: float
    fused: str | None = None  # an implementation of `jax.nn.dot_product_attention`

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        cache: KVCache | None,
        places: Int[Array, "B T"],
        positions: Int[Array, "B T"],
    ) -> tuple[Float[Array, "B T D"], KVCache]:
        config = self.config

        def project(name: str, heads: int, axis: str) -> Float[Array, "B T heads head_dim"]:
            has_bias = name in config.biased
            dense = Dense(heads * config.head_dim, (axis, "embed"), has_bias, name=name)
            return dense(x).reshape(*x.shape[:2], heads, config.head_dim)

        queries = project("query", config.heads, "heads")
        keys = project("key", config.kv_heads, "kv_heads")
        values = project("value", config.kv_heads, "kv_heads")
        if config.qk_norm:
            queries = RMSNorm(self.norm_eps, name="query_norm")(queries)
            keys = RMSNorm(self.norm_eps, name="key_norm")(keys)
        if config.rotary:
            queries = rotate(queries, positions, config.rotary)
            keys = rotate(keys, positions, config.rotary)

        new = KVCache.of(keys, values)
        cache = new if cache is None else cache.written(new, places)
        if self.fused:
            mixed = attend_fused(queries, cache, places, config.window, self.fused)
        else:
            visible = causal_mask(places, cache.keys.shape[2], config.window)
            mixed, weights = attend(queries, cache, visible, places[:, -1] + 1)
            self.sow("intermediates", "attention", weights)
        if config.gated:
            mixed *= jax.nn.sigmoid(project("gate", config.heads, "heads")).reshape(mixed.shape)
        out = Dense(x.shape[-1], ("embed", "heads"), "out" in config.biased, name="out")
        return out(mixed), cache


class OpenAttention(nn.Module):
    """Attention over a whole sequence: the layer's own input, or an encoder's output."""

    config: AttentionConfig

    def setup(self) -> None:
        width, biased = self.config.heads * self.config.head_dim, self.config.biased
        self.query = Dense(width, ("heads", "embed"), "query" in biased)
        self.key = Dense(width, ("heads", "embed"), "key" in biased)
        self.value = Dense(width, ("heads", "embed"), "value" in biased)
        self.out = Dense(width, ("embed", "heads"), "out" in biased)

    def remember(self, x: Float[Array, "B S D"]) -> KVCache:
        return KVCache.of(self._rotated(self._by_head(self.key(x))), self._by_head(self.value(x)))

    def __call__(
        self,
        x: Float[Array, "B T D"],
        memory: KVCache | None = None,
        visible: Bool[Array, "B 1 S"] | None = None,
    ) -> Float[Array, "B T D"]:
        queries = self._rotated(self._by_head(self.query(x)))
        mixed, weights = attend(queries, memory or self.remember(x), visible)
        self.sow("intermediates", "attention", weights)
        return self.out(mixed)

    def _by_head(self, x: Float[Array, "B T D"]) -> Float[Array, "B T heads head_dim"]:
        return x.reshape(*x.shape[:2], self.config.heads, -1)

    def _rotated(self, x: Float[Array, "B T H D"]) -> Float[Array, "B T H D"]:
        rotary = self.config.rotary
        return rotate(x, jnp.arange(x.shape[1])[None], rotary) if rotary else x
