"""Attention with its norms and RoPE: a decode step over the KV cache, and a short sequence whole.

The queries that share a KV head are the rows of one product. A decode step is flash-decoding:
blocks divide the filled part of the cache, and their results are joined by their log-sum-exps.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from modeling.config import AttentionConfig, RotaryConfig
from modeling.ops.attention import KVCache, Projected
from modeling.ops.dispatch import Kernel
from modeling.ops.gpu import rotary as rope
from modeling.ops.gpu.launching import (
    MIN_BLOCKS,
    Index,
    Ref,
    array_of,
    launch,
    padded,
    pipelined,
    prefetch,
    round_up,
)
from modeling.ops.gpu.matmul import through_shared
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MAX_PADDED_VALUES,
    MMA_ROWS,
    ROW_STEP,
    TileStream,
    multiply_add,
    store_terms,
    swizzled,
    term_count,
    transposed,
)
from modeling.ops.gpu.registers import (
    each_column,
    each_row,
    filled,
    indices,
    layout_of,
    load,
    store,
)
from modeling.ops.linear import Norm

KEYS = 64  # in a tile
MAX_VALUE_COLUMNS = 128  # a wider head is divided among blocks, or its sums would not fit
MAX_HEAD_DIM = {1: 256, 3: 64}  # by the count of terms, for shared memory
MAX_GROUP, MASKED = 32, -1e30
WGMMA = plgpu.Layout.WGMMA


def _product(left: Sequence[Ref], right: Sequence[Ref]) -> Float[Array, "64 N"]:
    def run(total: Ref) -> Array:
        multiply_add(total, left, right)
        return total[...]

    plgpu.commit_smem()
    return pl.run_scoped(run, plgpu.ACC((MMA_ROWS, right[0].shape[1]), jnp.float32))


def _scores(queries: Sequence[Ref], keys: Sequence[Ref], count: Index) -> Float[Array, "64 keys"]:
    scores = _product(queries, transposed(keys))
    return jnp.where(indices(scores.shape, 1, WGMMA) < count, scores, MASKED)


def _decode(
    x: Projected,
    cache: KVCache,
    places: Int[Array, "B 1"],
    positions: Int[Array, "B 1"],
    norms: tuple[Norm | None, Norm | None],
    *,
    config: AttentionConfig,
) -> tuple[Float[Array, "B 1 H*D"], KVCache]:
    batch, kv_heads, capacity, head_dim = cache.keys.shape
    size, group = round_up(head_dim, COLUMN_STEP), config.heads // kv_heads
    columns, dtype, terms = (
        math.gcd(size, MAX_VALUE_COLUMNS),
        cache.keys.dtype,
        term_count(cache.keys.dtype),
    )
    blocks = batch * kv_heads * size // columns
    splits = min(max(MIN_BLOCKS // blocks, 1), capacity // KEYS)
    # With heads of 128, two stages leave room for a second block on the SM.
    most_stages = 3 if terms == 1 and size == COLUMN_STEP else 2
    stages = min(most_stages, pl.cdiv(capacity // KEYS, splits))
    streams = [
        TileStream(KEYS, n, terms, (n, dtype) if terms > 1 else None, staged_slots=1)
        for n in (size, columns)
    ]
    x, cache, norms = jax.tree.map(lambda a: padded(a, size), (x, cache, norms))
    x = jax.tree.map(lambda a: a.reshape(batch, kv_heads, -1, size), x)

    def body(
        x: Any, caches: Any, where: Any, norms: Any, out: Ref, lse: Ref, **scratch: Any
    ) -> None:
        row, head, split, part = map(jax.lax.axis_index, ("row", "head", "split", "part"))
        x, caches = jax.tree.map(lambda ref: ref.at[row, head], (x, caches))
        own_columns, barriers = pl.ds(part * columns, columns), scratch["barriers"]
        caches = [caches.keys, caches.values.at[:, own_columns]]
        place, position, frequencies = where[0][row, 0], where[1][row, 0], where[2]
        length = jnp.minimum(place + 1, capacity)
        tiles = jax.lax.div(length + KEYS - 1, KEYS)
        share = jax.lax.div(tiles + splits - 1, splits)
        first, steps = split * share, jnp.clip(tiles - split * share, 0, share)

        def fetch(cached: Any, step: Index, slot: Index) -> None:
            keys = pl.ds(pl.multiple_of((first + step) * KEYS, KEYS), KEYS)
            for stream, cache, buffers in zip(streams, caches, cached, strict=True):
                stream.fetch(cache.at[keys], buffers, slot, barriers.at[slot])

        def positioned(values: Float[Array, "R D"], norm: Any) -> Float[Array, "R8 D"]:
            rows, layout = len(values), layout_of(*values.shape)
            if norm:
                scales = jax.lax.rsqrt(jnp.sum(values * values, axis=1) / head_dim + norm.eps)
                gain = each_column(load(norm.gain, layout.reduce(0)), rows, layout)
                values = values * each_row(scales, size, layout) * gain
            table = rope.table_at(position, frequencies, round_up(rows, ROW_STEP), config.rotary)
            return rope.rotated(values, table, config.rotary, scratch["turning"])

        def write(cached: Any, start: Index, slot: Index) -> None:
            """Put the new key and value in the tile that has landed, and in the cache."""
            key = positioned(_strip(x.keys.at[0]), norms[1])
            at = pl.multiple_of((place - start) & -ROW_STEP, ROW_STEP)
            news = (key, _strip(x.values.at[0, own_columns]))
            for index, (stream, new) in enumerate(zip(streams, news, strict=True)):
                landed = stream.landed(cached[index], slot, at, ROW_STEP)
                layout = layout_of(*new.shape)
                is_new = indices(new.shape, 0, layout) == place - start - at
                strip = jnp.where(is_new, new.astype(dtype), load(landed, layout))
                store(landed, strip)

                @pl.when((part == 0) | (index == 1))
                def _(cache: Ref = caches[index], strip: Array = strip) -> None:
                    store(cache.at[pl.ds(start + at, ROW_STEP)], strip)

        def consume(cached: Any, step: Index, slot: Index, carry: Any) -> tuple[Array, ...]:
            peak, mass, mixed = carry
            start = (first + step) * KEYS
            pl.when((place >= start) & (place < start + KEYS))(lambda: write(cached, start, slot))
            operands = []
            for stream, buffers in zip(streams, cached, strict=True):
                if stream.staged_from:
                    tile = stream.landed(buffers, slot, 0, KEYS)
                    stream.stage(buffers, step, load(tile, layout_of(KEYS, COLUMN_STEP, 4)))
                operands.append(stream.operand(buffers, step, slot))
            scores = _scores(scratch["queries"], operands[0], length - start)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            odds, kept = jnp.exp(scores - each_row(new_peak, KEYS, WGMMA)), jnp.exp(peak - new_peak)
            store_terms(scratch["odds"], odds)
            mixed = mixed * each_row(kept, columns, WGMMA) + _product(scratch["odds"], operands[1])
            return new_peak, mass * kept + odds.sum(axis=1), mixed

        def attend(cached: Any) -> tuple[Array, ...]:
            fetch_tile, consume_tile = partial(fetch, cached), partial(consume, cached)
            prefetch(steps, barriers, fetch_tile)
            queries = positioned(load(x.queries), norms[0]) * head_dim**-0.5
            store_terms([ref.at[: len(queries)] for ref in scratch["queries"]], queries)
            # The least mass keeps a block with no keys finite, and is lost in any other's sum.
            peak, mass = (filled((MMA_ROWS,), value, WGMMA.reduce(1)) for value in (MASKED, 1e-30))
            empty = (peak, mass, filled((MMA_ROWS, columns), 0.0, WGMMA))
            return pipelined(steps, barriers, fetch_tile, consume_tile, empty, lag=0)

        peak, mass, mixed = pl.run_scoped(attend, [stream.scratch(stages) for stream in streams])
        store(scratch["masses"], peak + jnp.log(mass))
        mixed *= each_row(1 / mass, columns, WGMMA)
        mixed = through_shared(mixed, lambda copy: load(copy.at[:group]))
        if x.gate is not None:
            mixed *= jax.nn.sigmoid(load(x.gate.at[:, own_columns]))
        store(out.at[split, row, head, :, own_columns], mixed)

        @pl.when(part == 0)
        def _() -> None:
            store(lse.at[split, row, head], load(scratch["masses"].at[:group]))

    scratch = {
        "barriers": plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        "queries": [swizzled(MMA_ROWS, size)] * terms,
        "odds": [swizzled(MMA_ROWS, KEYS)] * terms,
        "turning": rope.scratch(group, size, config.rotary),
        "masses": plgpu.SMEM((MMA_ROWS,), jnp.float32),
    }
    grid = {"row": batch, "head": kv_heads, "split": splits, "part": size // columns}
    shape, refs = (splits, batch, kv_heads, group), jax.tree.map(jax.new_ref, cache)
    run = launch(
        body, "decode_attention", grid, (array_of(*shape, size), array_of(*shape)), scratch
    )
    parts, lse = run(x, refs, (places, positions, rope.frequencies(config.rotary, size)), norms)
    cache = jax.tree.map(lambda ref: jax.freeze(ref)[..., :head_dim], refs)
    return _joined(parts, lse)[..., :head_dim].reshape(batch, 1, -1), cache


def _strip(vector: Ref) -> Float[Array, "8 D"]:
    """Shared memory is swizzled in strips of rows, so a lone row is repeated to fill one."""
    layout = layout_of(ROW_STEP, *vector.shape)
    return each_column(load(vector, layout.reduce(0)), ROW_STEP, layout)


def _joined(parts: Float[Array, "splits ... D"], lse: Float[Array, "splits ..."]) -> Array:
    """Written out split by split, which XLA makes one launch."""
    if len(parts) == 1:
        return parts[0]
    peak = reduce(jnp.maximum, lse)
    odds = [jnp.exp(own - peak)[..., None] for own in lse]
    shares = [part * own for part, own in zip(parts, odds, strict=True)]
    return reduce(jnp.add, shares) / reduce(jnp.add, odds)


def _decode_variant(x: Projected, cache: Any, *_: Any, config: AttentionConfig) -> str | None:
    if cache is None or x.queries.shape[1] != 1 or config.window:
        return None
    is_ragged = config.head_dim % COLUMN_STEP and cache.keys.size > MAX_PADDED_VALUES
    fits = config.head_dim <= MAX_HEAD_DIM[term_count(cache.keys.dtype)]
    is_tiled = cache.keys.shape[2] % KEYS == 0 and config.heads // config.kv_heads <= MAX_GROUP
    return f"attention/{cache.keys.dtype}" if fits and is_tiled and not is_ragged else None


def _bidirectional(
    x: Projected, *, rotary: RotaryConfig | None, dtype: str
) -> Float[Array, "B T H*D"]:
    batch, length, heads, head_dim = x.queries.shape
    size, rows = COLUMN_STEP, round_up(length, ROW_STEP)
    x = jax.tree.map(lambda a: padded(a, size).reshape(batch, length, -1), x)

    def body(x: Any, table: Any, out: Ref, **scratch: Any) -> None:
        head = (
            jax.lax.axis_index("row"),
            slice(None),
            pl.ds(jax.lax.axis_index("head") * size, size),
        )
        queries, keys, values = (load(ref.at[head]) for ref in x[:3])
        table, turning = jax.tree.map(load, table), scratch["turning"]
        queries = rope.rotated(queries, table, rotary, turning) * head_dim**-0.5
        store_terms([ref.at[:rows] for ref in scratch["queries"]], queries)
        keys = rope.rotated(keys, table, rotary, turning)
        store_terms([ref.at[:rows] for ref in scratch["keys"]], keys)
        store(scratch["mixed"].at[:length], values)
        layout = layout_of(KEYS, size, 4)
        is_key = indices((KEYS, size), 0, layout) < length
        store_terms(scratch["values"], jnp.where(is_key, load(scratch["mixed"], layout), 0))

        scores = _scores(scratch["queries"], scratch["keys"], length)
        odds = jnp.exp(scores - each_row(scores.max(axis=1), KEYS, WGMMA))
        store_terms(scratch["odds"], odds * each_row(1 / odds.sum(axis=1), KEYS, WGMMA))
        store(scratch["mixed"], _product(scratch["odds"], scratch["values"]))
        store(out.at[head], load(scratch["mixed"].at[:length]).astype(dtype))

    terms = [swizzled(KEYS, size)] * term_count(jnp.float32)
    scratch = {
        **dict.fromkeys(("queries", "keys", "values", "odds"), terms),
        "turning": rope.scratch(length, size, rotary),
        "mixed": plgpu.SMEM((KEYS, size), jnp.float32),
    }
    out = array_of(batch, length, heads * size, dtype=dtype)
    run = launch(body, "bidirectional_attention", {"row": batch, "head": heads}, out, scratch)
    mixed = run(x, rope.table_from_start(rows, size, rotary))
    return mixed.reshape(batch, length, heads, size)[..., :head_dim].reshape(batch, length, -1)


def _bidirectional_variant(x: Projected, **static: Any) -> str | None:
    _, length, _, head_dim = x.queries.shape
    fits = length <= KEYS and head_dim <= COLUMN_STEP and x.keys.shape == x.queries.shape
    return "bidirectional_attention" if fits else None


causal_attention = Kernel(_decode, _decode_variant)
bidirectional_attention = Kernel(_bidirectional, _bidirectional_variant)
