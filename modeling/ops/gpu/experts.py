"""Grouped products that read each chosen expert once, where it lies.

A pair is a token and one of its experts. Pairs are sorted by expert, so a block finds its rows by
counting ids, and a block whose expert has no token ends at once.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from modeling.config import Activation, MoEConfig
from modeling.ops.dispatch import Kernel
from modeling.ops.experts import Experts, weighted_sum
from modeling.ops.gpu.launching import Index, Ref, array_of, launch, padded, round_up
from modeling.ops.gpu.matmul import Tiling, activated, shared
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MMA_ROWS,
    ROW_STEP,
    common_format,
    tiled,
    unpacking_order,
)
from modeling.ops.gpu.registers import THREADS, count, indices, load, store, vector_layout
from modeling.ops.matmul import Stored

MAX_PAIRS = 4096  # a block holds all their ids in its registers


def _run_experts(
    x: Float[Array, "N D"],
    experts: Experts,
    top_k_ids: Int[Array, "N K"],
    routing_weights: Float[Array, "N K"],
    *,
    config: MoEConfig,
) -> Float[Array, "N D"]:
    (tokens, width), ids = x.shape, top_k_ids.reshape(-1)
    if len(ids) > THREADS and len(ids) % 32:  # or every thread would hold most of them
        ids = padded(ids, round_up(len(ids), THREADS), value=experts.count)
    outer, hidden = (round_up(size, COLUMN_STEP) for size in experts.down.shape[1:])
    inner = [tiled(stack, hidden, outer) for stack in experts.inner]
    down = tiled(experts.down, outer, hidden)

    x, places = unpacking_order(padded(x, outer), inner[0]), None
    if tokens > 1:  # a lone token's experts all differ, and all read its one row
        x, places = _sorted_by_expert(x, ids, top_k_ids.shape[1], down.dtype)
    routing = (ids, places, top_k_ids.shape)
    x = _grouped(x, inner, *routing, config.expert.activation, down.dtype)
    y = _grouped(unpacking_order(x, down), [down], *routing, None, jnp.float32)[:, :width]
    y = y[None] if places is None else y[places.reshape(top_k_ids.shape)]
    return weighted_sum(y, routing_weights, (top_k_ids >= 0) & (top_k_ids < experts.count))


def _sorted_by_expert(
    x: Float[Array, "N D"], ids: Int[Array, " pairs"], k: int, dtype: Any
) -> tuple[Float[Array, "N*K D"], Int[Array, " N*K"]]:
    """A row for each pair, and where each pair's row is."""
    pairs = len(x) * k

    def body(x: Ref, ids: Ref, rows: Ref, places: Ref) -> None:
        pair = jax.lax.axis_index("pair")
        row, others, own = load(x.at[jax.lax.div(pair, k)]), load(ids), ids[pair]
        index = indices(ids.shape, 0, vector_layout(*ids.shape))
        is_before = (others < own) | ((others == own) & (index < pair))
        places[pair] = place = count(is_before & (index < pairs))
        store(rows.at[place], row.astype(dtype))

    outputs = array_of(pairs, x.shape[1], dtype=dtype), array_of(pairs, dtype=jnp.int32)
    return launch(body, "sort_by_expert", {"pair": pairs}, outputs)(x, ids)


def _grouped(
    x: Float[Array, "rows I"],
    stacks: Sequence[Stored],
    ids: Int[Array, " pairs"],
    places: Int[Array, " N*K"] | None,
    shape: tuple[int, ...],
    activation: Activation | None,
    dtype: Any,
) -> Float[Array, "N*K O"]:
    (tokens, k), (experts, outputs, _) = shape, stacks[0].shape
    pairs = tokens * k
    is_by_pair = pairs <= experts or places is None
    groups = pairs if is_by_pair else experts
    # In a decode step a tile holds every token. In a prompt it holds twice an expert's share.
    rows = min(tokens, max(round_up(2 * pairs // experts, ROW_STEP), MMA_ROWS // 2), MMA_ROWS)
    tiling = Tiling.of(x, stacks, len(stacks), rows, groups, stages_x=True)

    def body(x: Ref, stacks: Any, ids: Ref, places: Ref, out: Ref, **scratch: Any) -> None:
        group, first = (
            jax.lax.axis_index("group"),
            jax.lax.axis_index("outputs") * tiling.weight.rows,
        )
        expert = ids[group] if is_by_pair else group
        start, size = group, jnp.int32(1)
        is_wanted = (expert >= 0) & (expert < experts)
        if places is not None:
            others = load(ids)
            start, size = count(others < expert), count(others == expert)
            if is_by_pair:  # an expert's first pair stands for them all
                is_wanted &= places[group] == start

        @pl.loop(0, jnp.where(is_wanted, jax.lax.div(size + rows - 1, rows), 0))
        def _(tile: Index) -> None:
            at = start + tile * rows
            own = jax.tree.map(lambda stack: stack.at[expert], stacks)
            source = x if x.shape[0] == 1 else x.at[pl.ds(at, rows)]
            sums = shared(
                tiling.multiply(source, own, pl.multiple_of(first, ROW_STEP), scratch), scratch
            )

            @pl.loop(0, jnp.minimum(size - tile * rows, rows))
            def _(row: Index) -> None:
                y = activated([load(own.at[row]) for own in sums], activation)
                store(out.at[at + row, pl.ds(first, tiling.weight.rows)], y.astype(dtype))

    grid = {"group": groups, "outputs": outputs // tiling.weight.rows}
    out = array_of(pairs, outputs, dtype=dtype)
    return launch(body, "experts", grid, out, tiling.scratch())(x, stacks, ids, places)


def _variant(x: Array, experts: Experts, top_k_ids: Array, *_: Any, **__: Any) -> str | None:
    form = common_format([*experts.inner, experts.down], COLUMN_STEP)
    return f"experts/{form}" if form and 0 < top_k_ids.size <= MAX_PAIRS else None


run_experts = Kernel(_run_experts, _variant)
