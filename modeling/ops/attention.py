"""Grouped-query attention, with its norms, RoPE and KV cache."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from modeling.config import AttentionConfig, RotaryConfig
from modeling.ops.dispatch import current_backend, is_whole, operation
from modeling.ops.linear import Norm, normed
from modeling.ops.matmul import cache_matmul
from modeling.rotary import rotate

# Some versions of cuDNN have a gradient only for lengths that are multiples of this.
FUSED_LENGTH_STEP = 64


class Projected(NamedTuple):
    """An attention layer's projections of its input, before any norm or RoPE."""

    queries: Float[Array, "B T H D"]
    keys: Float[Array, "B T KV D"]
    values: Float[Array, "B T KV D"]
    gate: Float[Array, "B T H D"] | None = None


class KVCache(struct.PyTreeNode):
    """One layer's keys and values."""

    keys: Float[Array, "B KV capacity D"]
    values: Float[Array, "B KV capacity D"]

    @classmethod
    def empty(cls, config: AttentionConfig, batch: int, capacity: int, dtype: DTypeLike) -> Self:
        shape = (batch, config.kv_heads, capacity, config.head_dim)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @classmethod
    def of(cls, keys: Float[Array, "B T KV D"], values: Float[Array, "B T KV D"]) -> Self:
        """Return a cache that holds just these keys and values."""
        return cls(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def write(self, new: Self, places: Int[Array, "B T"]) -> Self:
        """Return a copy with `new` at `places`.

        What lies past the capacity is dropped. `Backbone` checks that only padding does.
        """

        def write_head(head: Array, entries: Array, indices: Array) -> Array:
            return head.at[indices].set(
                entries.astype(head.dtype), mode="drop", unique_indices=True
            )

        # Given one index for all heads, XLA would copy a lone row's cache at every step.
        by_head = jnp.broadcast_to(places[:, None], new.keys.shape[:3])
        write_all = jax.vmap(jax.vmap(write_head))
        return jax.tree.map(lambda old, entries: write_all(old, entries, by_head), self, new)


def attend(
    queries: Float[Array, "B T H D"],
    memory: KVCache,
    visible: Bool[Array, "B queries S"] | None = None,
    filled: Int[Array, " B"] | None = None,
    bias: Float[Array, "B H T S"] | None = None,
) -> tuple[Float[Array, "B T H*D"], Float[Array, "B H T S"]]:
    """Scaled dot-product attention: the mixed values, and the weights that mixed them.

    `visible` has a row for each query, or one for all. Nothing past `filled` may be visible.
    """
    batch, length, heads, head_dim = queries.shape
    kv_heads = memory.keys.shape[1]
    # Queries that share a KV head become rows of one product, so the cache is read once.
    grouped = queries.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim) * head_dim**-0.5
    scores = cache_matmul(grouped, memory.keys, filled).reshape(batch, heads, length, -1)
    if bias is not None:
        scores += bias
    if visible is not None:
        scores = jnp.where(visible[:, None], scores, -1e30)
    weights = jax.nn.softmax(scores, axis=-1)
    probabilities = weights.reshape(*grouped.shape[:3], -1)
    mixed = cache_matmul(probabilities, memory.values, filled, mixes=True)
    mixed = mixed.reshape(batch, heads, length, head_dim).swapaxes(1, 2)
    return mixed.reshape(batch, length, -1), weights


def causal_mask(
    places: Int[Array, "B T"], capacity: int, window: int | None = None
) -> Bool[Array, "B T capacity"]:
    """Return which places of a cache the query at each of `places` may see."""
    distance = places[:, :, None] - jnp.arange(capacity)
    visible = distance >= 0
    if window is not None:
        visible &= distance < window
    return visible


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


def attend_cacheless(
    queries: Float[Array, "B T H D"],
    keys: Float[Array, "B T KV D"],
    values: Float[Array, "B T KV D"],
    window: int | None,
    implementation: Any,
) -> Float[Array, "B T H*D"]:
    """Causal attention over whole sequences, in bfloat16, by a library's kernel.

    Neither it nor its gradient forms a mask or the weights.
    """
    batch, length = queries.shape[:2]
    # No query sees a later key, so padding at the end changes nothing.
    padding = ((0, 0), (0, -length % FUSED_LENGTH_STEP), (0, 0), (0, 0))
    queries, keys, values = (
        jnp.pad(x.astype(jnp.bfloat16), padding) for x in (queries, keys, values)
    )
    mixed = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        is_causal=True,
        local_window_size=(window - 1, 0) if window and window < length else None,
        implementation=implementation,
    )
    return mixed[:, :length].reshape(batch, length, -1).astype(jnp.float32)


def attend_unmasked(
    queries: Float[Array, "B T H D"], memory: KVCache, implementation: Any
) -> Float[Array, "B T H*D"]:
    """Attention to all of `memory`, by a library's kernel, which never forms the weights."""
    keys, values = memory.keys.swapaxes(1, 2), memory.values.swapaxes(1, 2)
    queries = queries.astype(keys.dtype)
    mixed = jax.nn.dot_product_attention(queries, keys, values, implementation=implementation)
    return mixed.reshape(*queries.shape[:2], -1).astype(jnp.float32)


def positioned(
    x: Float[Array, "B T H D"],
    positions: Int[Array, "B T"],
    rotary: RotaryConfig | None,
    norm: Norm | None = None,
) -> Float[Array, "B T H D"]:
    """Apply the norm and RoPE to queries or keys, so that they can be compared."""
    x = normed(x, norm)
    return rotate(x, positions, rotary) if rotary else x


@operation
def causal_attention(
    x: Projected,
    cache: KVCache | None,
    places: Int[Array, "B T"],
    positions: Int[Array, "B T"],
    norms: tuple[Norm | None, Norm | None],
    *,
    config: AttentionConfig,
) -> tuple[Float[Array, "B T H*D"], KVCache]:
    """Write the new keys and values at `places`, and attend to the cache up to there."""
    query_norm, key_norm = norms
    queries = positioned(x.queries, positions, config.rotary, query_norm)
    keys = positioned(x.keys, positions, config.rotary, key_norm)
    new = KVCache.of(keys, x.values)
    backend = current_backend()
    is_cacheless = cache is None
    cache = new if cache is None else cache.write(new, places)
    if is_cacheless and backend.cacheless_attention and is_whole(x):
        library = backend.cacheless_attention
        mixed = attend_cacheless(queries, keys, x.values, config.window, library)
    elif backend.fused_attention:
        mixed = attend_fused(queries, cache, places, config.window, backend.fused_attention)
    else:
        visible = causal_mask(places, cache.keys.shape[2], config.window)
        mixed, _ = attend(queries, cache, visible, filled=places[:, -1] + 1)
    if x.gate is not None:
        mixed *= jax.nn.sigmoid(x.gate).reshape(mixed.shape)
    return mixed, cache


@operation
def bidirectional_attention(
    x: Projected, *, rotary: RotaryConfig | None, dtype: str
) -> Float[Array, "B T H*D"]:
    """Attend from every position of a sequence to every other."""
    positions = jnp.arange(x.queries.shape[1])[None]
    queries = positioned(x.queries, positions, rotary)
    keys = positioned(x.keys, positions, rotary)
    mixed, _ = attend(queries, KVCache.of(keys, x.values))
    return mixed.astype(dtype)
