"""Attention with its norms and RoPE: a decode step over the KV cache, and a short sequence whole.

The queries that share a KV head are the rows of one product. A decode step is flash-decoding:
blocks divide the filled part of the cache, and their results are joined by their log-sum-exps.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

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
    pad_to,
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
    Landing,
    TileBuffers,
    TileStream,
    multiply_add,
    store_terms,
    swizzled_buffer,
    term_count,
    transpose_terms,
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
MAX_GROUP = 32  # query heads for each KV head
MASKED = -1e30
WGMMA = plgpu.Layout.WGMMA


def _product(left: Sequence[Ref], right: Sequence[Ref]) -> Float[Array, "64 N"]:
    """Multiply two matrices of terms in shared memory, and wait for the result."""

    def run(total: Ref) -> Array:
        multiply_add(total, left, right)
        return total[...]

    plgpu.commit_smem()
    return pl.run_scoped(run, plgpu.ACC((MMA_ROWS, right[0].shape[1]), jnp.float32))


def _scores(queries: Sequence[Ref], keys: Sequence[Ref], count: Index) -> Float[Array, "64 keys"]:
    """Each query's product with each key, masked past the first `count` keys."""
    scores = _product(queries, transpose_terms(keys))
    return jnp.where(indices(scores.shape, 1, WGMMA) < count, scores, MASKED)


class _DecodePlan(NamedTuple):
    """How a decode step is divided among blocks, and how a block streams the cache."""

    rotary: RotaryConfig | None
    group: int  # how many query heads share a KV head
    capacity: int
    head_dim: int
    size: int  # of a head, with its padding
    columns: int  # how many of a head's value columns a block takes
    splits: int  # how many blocks divide the positions of a KV head
    stages: int
    streams: tuple[TileStream, TileStream]  # of the keys and of the values


def _plan_decode(cache: KVCache, config: AttentionConfig) -> _DecodePlan:
    batch, kv_heads, capacity, head_dim = cache.keys.shape
    size = round_up(head_dim, COLUMN_STEP)
    columns = math.gcd(size, MAX_VALUE_COLUMNS)
    terms = term_count(cache.keys.dtype)
    blocks = batch * kv_heads * size // columns
    splits = min(max(MIN_BLOCKS // blocks, 1), capacity // KEYS)
    # With heads of 128, two stages leave room for a second block on the SM.
    max_stages = 3 if terms == 1 and size == COLUMN_STEP else 2

    def stream(width: int) -> TileStream:
        landing = Landing(width, cache.keys.dtype) if terms > 1 else None
        return TileStream(KEYS, width, terms, landing, staged_slots=1)

    return _DecodePlan(
        rotary=config.rotary,
        group=config.heads // kv_heads,
        capacity=capacity,
        head_dim=head_dim,
        size=size,
        columns=columns,
        splits=splits,
        stages=min(max_stages, pl.cdiv(capacity // KEYS, splits)),
        streams=(stream(size), stream(columns)),
    )


class _DecodeInputs(NamedTuple):
    """The operands of the decode kernel, which sees each array as a reference."""

    x: Any  # `Projected`, with the queries grouped by KV head
    cache: Any
    places: Ref
    positions: Ref
    frequencies: Ref
    norms: tuple[Any, Any]  # of the queries and of the keys


class _OnlineSoftmax(NamedTuple):
    """Attention over the tiles so far, before it is divided by `mass`."""

    peak: Float[Array, " 64"]  # each query's greatest score
    mass: Float[Array, " 64"]  # the sum of `exp(score - peak)`
    mixed: Float[Array, "64 columns"]  # the sum of the values, with those weights


class _DecodeBlock:
    """One block's share of a decode step: a KV head, a split of its keys and a part of its values.

    A method's `buffers` are those of the keys' stream and of the values'.
    """

    def __init__(self, plan: _DecodePlan, inputs: _DecodeInputs, scratch: dict[str, Any]) -> None:
        self._plan = plan
        self._scratch = scratch
        self._frequencies = inputs.frequencies
        self._query_norm, self._key_norm = inputs.norms

        grid_axes = ("row", "head", "split", "part")
        self._row, self._head, self._split, self._part = map(jax.lax.axis_index, grid_axes)
        self._x, cache = jax.tree.map(
            lambda ref: ref.at[self._row, self._head], (inputs.x, inputs.cache)
        )
        self._columns = pl.ds(self._part * plan.columns, plan.columns)
        self._caches = (cache.keys, cache.values.at[:, self._columns])
        self._place = inputs.places[self._row, 0]
        self._position = inputs.positions[self._row, 0]

        self._length = jnp.minimum(self._place + 1, plan.capacity)
        tiles = jax.lax.div(self._length + KEYS - 1, KEYS)
        tiles_per_split = jax.lax.div(tiles + plan.splits - 1, plan.splits)
        self._first_tile = self._split * tiles_per_split
        self._steps = jnp.clip(tiles - self._split * tiles_per_split, 0, tiles_per_split)

    def attend(self, buffers: Sequence[TileBuffers]) -> _OnlineSoftmax:
        """Stream the block's tiles of the cache past its queries."""
        barriers = self._scratch["barriers"]
        fetch = partial(self._fetch, buffers)
        prefetch(self._steps, barriers, fetch)
        queries = self._norm_and_rotate(load(self._x.queries), self._query_norm)
        queries *= self._plan.head_dim**-0.5
        store_terms([ref.at[: len(queries)] for ref in self._scratch["queries"]], queries)
        empty = _OnlineSoftmax(
            peak=filled((MMA_ROWS,), MASKED, WGMMA.reduce(1)),
            # This keeps a block with no keys finite, and is lost in any other's sum.
            mass=filled((MMA_ROWS,), 1e-30, WGMMA.reduce(1)),
            mixed=filled((MMA_ROWS, self._plan.columns), 0.0, WGMMA),
        )
        consume = partial(self._consume, buffers)
        return pipelined(self._steps, barriers, fetch, consume, empty, lag=0)

    def write_result(self, softmax: _OnlineSoftmax, out: Ref, lse: Ref) -> None:
        """Write the split's output, and the log-sum-exp by which the splits are joined."""
        group = self._plan.group
        log_sums = self._scratch["log_sums"]
        store(log_sums, softmax.peak + jnp.log(softmax.mass))
        mixed = softmax.mixed * each_row(1 / softmax.mass, self._plan.columns, WGMMA)
        mixed = through_shared(mixed, lambda copy: load(copy.at[:group]))
        if self._x.gate is not None:
            mixed *= jax.nn.sigmoid(load(self._x.gate.at[:, self._columns]))
        store(out.at[self._split, self._row, self._head, :, self._columns], mixed)

        @pl.when(self._part == 0)
        def _() -> None:
            store(lse.at[self._split, self._row, self._head], load(log_sums.at[:group]))

    def _fetch(self, buffers: Sequence[TileBuffers], step: Index, slot: Index) -> None:
        keys = pl.ds(pl.multiple_of((self._first_tile + step) * KEYS, KEYS), KEYS)
        barrier = self._scratch["barriers"].at[slot]
        for stream, cache, buffer in zip(self._plan.streams, self._caches, buffers, strict=True):
            stream.fetch(cache.at[keys], buffer, slot, barrier)

    def _consume(
        self, buffers: Sequence[TileBuffers], step: Index, slot: Index, softmax: _OnlineSoftmax
    ) -> _OnlineSoftmax:
        """Add one tile of keys and values to the softmax."""
        start = (self._first_tile + step) * KEYS

        @pl.when((self._place >= start) & (self._place < start + KEYS))
        def _() -> None:
            self._write_new_entry(buffers, start, slot)

        operands = []
        for stream, buffer in zip(self._plan.streams, buffers, strict=True):
            if stream.staged_from:
                tile = stream.landed(buffer, slot, 0, KEYS)
                stream.stage(buffer, step, load(tile, layout_of(KEYS, COLUMN_STEP, 4)))
            operands.append(stream.operand(buffer, step, slot))
        keys, values = operands

        scores = _scores(self._scratch["queries"], keys, self._length - start)
        peak = jnp.maximum(softmax.peak, scores.max(axis=1))
        odds = jnp.exp(scores - each_row(peak, KEYS, WGMMA))
        rescale = jnp.exp(softmax.peak - peak)
        store_terms(self._scratch["odds"], odds)
        mixed = softmax.mixed * each_row(rescale, self._plan.columns, WGMMA)
        mixed += _product(self._scratch["odds"], values)
        mass = softmax.mass * rescale + odds.sum(axis=1)
        return _OnlineSoftmax(peak, mass, mixed)

    def _write_new_entry(self, buffers: Sequence[TileBuffers], start: Index, slot: Index) -> None:
        """Put the new key and value in the tile that has landed, and in the cache."""
        key = self._norm_and_rotate(_load_as_strip(self._x.keys.at[0]), self._key_norm)
        strip_start = pl.multiple_of((self._place - start) & -ROW_STEP, ROW_STEP)
        value = _load_as_strip(self._x.values.at[0, self._columns])

        def write(entry: Float[Array, "8 D"], *, is_value: bool) -> None:
            index = 1 if is_value else 0
            cache = self._caches[index]
            landed = self._plan.streams[index].landed(buffers[index], slot, strip_start, ROW_STEP)
            layout = layout_of(*entry.shape)
            is_new = indices(entry.shape, 0, layout) == self._place - start - strip_start
            strip = jnp.where(is_new, entry.astype(cache.dtype), load(landed, layout))
            store(landed, strip)

            # Each part has its columns of the value, but all have the key, so the first writes it.
            @pl.when((self._part == 0) | is_value)
            def _() -> None:
                store(cache.at[pl.ds(start + strip_start, ROW_STEP)], strip)

        write(key, is_value=False)
        write(value, is_value=True)

    def _norm_and_rotate(self, x: Float[Array, "R D"], norm: Any) -> Float[Array, "R8 D"]:
        plan = self._plan
        rows = len(x)
        layout = layout_of(*x.shape)
        if norm:
            scales = jax.lax.rsqrt(jnp.sum(x * x, axis=1) / plan.head_dim + norm.eps)
            gain = each_column(load(norm.gain, layout.reduce(0)), rows, layout)
            x = x * each_row(scales, plan.size, layout) * gain
        rotary = plan.rotary
        table = rope.table_at(self._position, self._frequencies, round_up(rows, ROW_STEP), rotary)
        return rope.rotate(x, table, rotary, self._scratch["rope"])


def _decode(
    x: Projected,
    cache: KVCache,
    places: Int[Array, "B 1"],
    positions: Int[Array, "B 1"],
    norms: tuple[Norm | None, Norm | None],
    *,
    config: AttentionConfig,
) -> tuple[Float[Array, "B 1 H*D"], KVCache]:
    """The kernel of `causal_attention`, for one token. It writes the cache in place."""
    batch, kv_heads, _, head_dim = cache.keys.shape
    plan = _plan_decode(cache, config)
    size = plan.size
    x, cache, norms = jax.tree.map(lambda leaf: pad_to(leaf, size), (x, cache, norms))
    x = jax.tree.map(lambda leaf: leaf.reshape(batch, kv_heads, -1, size), x)

    def body(inputs: _DecodeInputs, out: Ref, lse: Ref, **scratch: Any) -> None:
        block = _DecodeBlock(plan, inputs, scratch)
        buffers = [stream.scratch(plan.stages) for stream in plan.streams]
        block.write_result(pl.run_scoped(block.attend, buffers), out, lse)

    terms = term_count(cache.keys.dtype)
    scratch = {
        "barriers": plgpu.Barrier(num_arrivals=2, num_barriers=plan.stages),
        "queries": [swizzled_buffer(MMA_ROWS, size)] * terms,
        "odds": [swizzled_buffer(MMA_ROWS, KEYS)] * terms,
        "rope": rope.scratch(plan.group, size, config.rotary),
        "log_sums": plgpu.SMEM((MMA_ROWS,), jnp.float32),
    }
    grid = {"row": batch, "head": kv_heads, "split": plan.splits, "part": size // plan.columns}
    lse_shape = (plan.splits, batch, kv_heads, plan.group)
    outputs = (array_of(*lse_shape, size), array_of(*lse_shape))
    cache_refs = jax.tree.map(jax.new_ref, cache)
    run = launch(body, "decode_attention", grid, outputs, scratch)
    frequencies = rope.frequencies(config.rotary, size)
    parts, lse = run(_DecodeInputs(x, cache_refs, places, positions, frequencies, norms))
    cache = jax.tree.map(lambda ref: jax.freeze(ref)[..., :head_dim], cache_refs)
    return _join_splits(parts, lse)[..., :head_dim].reshape(batch, 1, -1), cache


def _load_as_strip(vector: Ref) -> Float[Array, "8 D"]:
    """Load a vector, repeated to fill a strip of rows, the unit that shared memory swizzles."""
    layout = layout_of(ROW_STEP, *vector.shape)
    return each_column(load(vector, layout.reduce(0)), ROW_STEP, layout)


def _join_splits(parts: Float[Array, "splits ... D"], lse: Float[Array, "splits ..."]) -> Array:
    """Average the splits' results, weighted by their log-sum-exps.

    It is written out split by split, which XLA makes one launch.
    """
    if len(parts) == 1:
        return parts[0]
    peak = reduce(jnp.maximum, lse)
    weights = [jnp.exp(split_lse - peak)[..., None] for split_lse in lse]
    weighted = [part * weight for part, weight in zip(parts, weights, strict=True)]
    return reduce(jnp.add, weighted) / reduce(jnp.add, weights)


def _decode_variant(x: Projected, cache: Any, *_: Any, config: AttentionConfig) -> str | None:
    if cache is None or x.queries.shape[1] != 1 or config.window:
        return None
    needs_padding = config.head_dim % COLUMN_STEP != 0
    copies_too_much = needs_padding and cache.keys.size > MAX_PADDED_VALUES
    fits = config.head_dim <= MAX_HEAD_DIM[term_count(cache.keys.dtype)]
    is_tiled = cache.keys.shape[2] % KEYS == 0 and config.heads // config.kv_heads <= MAX_GROUP
    return f"attention/{cache.keys.dtype}" if fits and is_tiled and not copies_too_much else None


def _bidirectional(
    x: Projected, *, rotary: RotaryConfig | None, dtype: str
) -> Float[Array, "B T H*D"]:
    """The kernel of `bidirectional_attention`. A block takes one head of one short sequence."""
    batch, length, heads, head_dim = x.queries.shape
    size = COLUMN_STEP
    rows = round_up(length, ROW_STEP)
    x = jax.tree.map(lambda leaf: pad_to(leaf, size).reshape(batch, length, -1), x)

    def body(x: Any, table: Any, out: Ref, **scratch: Any) -> None:
        row = jax.lax.axis_index("row")
        columns = pl.ds(jax.lax.axis_index("head") * size, size)
        queries, keys, values = (load(ref.at[row, :, columns]) for ref in x[:3])
        table = jax.tree.map(load, table)
        queries = rope.rotate(queries, table, rotary, scratch["rope"]) * head_dim**-0.5
        store_terms([ref.at[:rows] for ref in scratch["queries"]], queries)
        keys = rope.rotate(keys, table, rotary, scratch["rope"])
        store_terms([ref.at[:rows] for ref in scratch["keys"]], keys)

        # The values pass through the output's buffer, to be padded with zeros to a whole tile.
        store(scratch["mixed"].at[:length], values)
        layout = layout_of(KEYS, size, 4)
        is_key = indices((KEYS, size), 0, layout) < length
        store_terms(scratch["values"], jnp.where(is_key, load(scratch["mixed"], layout), 0))

        scores = _scores(scratch["queries"], scratch["keys"], length)
        odds = jnp.exp(scores - each_row(scores.max(axis=1), KEYS, WGMMA))
        store_terms(scratch["odds"], odds * each_row(1 / odds.sum(axis=1), KEYS, WGMMA))
        store(scratch["mixed"], _product(scratch["odds"], scratch["values"]))
        store(out.at[row, :, columns], load(scratch["mixed"].at[:length]).astype(dtype))

    terms = [swizzled_buffer(KEYS, size)] * term_count(jnp.float32)
    scratch = {
        **dict.fromkeys(("queries", "keys", "values", "odds"), terms),
        "rope": rope.scratch(length, size, rotary),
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
