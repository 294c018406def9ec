"""Grouped products that read each chosen expert once, where it lies.

A pair is a token and one of its experts, and a group is the pairs of one expert. A first launch
gives each group a run of rows. A block whose group is empty ends at once, so an id that names no
expert here, such as -1, reads no weight.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from modeling.config import Activation, MoEConfig
from modeling.ops.dispatch import Kernel
from modeling.ops.experts import Experts, weighted_sum
from modeling.ops.gpu.launching import Index, Ref, array_of, launch, pad_to, round_up
from modeling.ops.gpu.matmul import activated, barriers_for, multiply, through_shared
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MMA_ROWS,
    ROW_STEP,
    common_format,
    pad_weight,
    to_unpacking_order,
)
from modeling.ops.gpu.registers import (
    THREADS,
    held_values,
    indices,
    layout_of,
    load,
    store,
    vector_layout,
)
from modeling.ops.gpu.tiling import Product, best_tiling
from modeling.ops.matmul import Stored

MAX_PAIRS = 16_384  # a block of the first launch holds all their ids in its registers
MAX_SORTING_BLOCKS = 2048  # each reads all the ids, so past this a block takes a token's pairs
MAX_RAGGED_IDS = 32  # in each thread. Threads hold copies if the ids do not divide among them
COUNT_BITS = 16  # two counts of pairs share a word, so that one reduction finds both
MAX_SHORT_SHARE = 40  # an expert that expects more tokens often gets more than 64


class Groups(NamedTuple):
    """How a call's pairs are grouped, and where each group's rows start."""

    tokens: int
    k: int
    experts: int  # on this device
    all_experts: int

    @property
    def pairs(self) -> int:
        return self.tokens * self.k

    @property
    def is_by_pair(self) -> bool:
        """Whether there is a group for each pair and not for each expert, which can be fewer.

        An expert's first pair then stands for all its pairs, and the others' groups are empty.
        """
        return self.pairs <= self.experts or self.tokens == 1

    @property
    def num_groups(self) -> int:
        return self.pairs if self.is_by_pair else self.experts

    @property
    def rows(self) -> int:
        """The rows of all the groups, with the gaps between them."""
        return self.first_row(self.experts, self.pairs)

    def first_row(self, expert: Index, earlier_pairs: Index) -> Index:
        """Where an expert's rows start, given how many pairs have a lower id.

        Tiles are loaded in strips of 8 rows, so every group is left room to fill its last strip.
        """
        if self.is_by_pair:
            return ROW_STEP * earlier_pairs
        return (earlier_pairs + (ROW_STEP - 1) * (expert + 1)) & -ROW_STEP

    def tile_rows(self, dtype: Any) -> int:
        """The height of a tile: all the tokens if they are few, or twice an expert's share."""
        share = self.pairs // self.all_experts
        if share > MAX_SHORT_SHARE and dtype == jnp.bfloat16:
            return 2 * MMA_ROWS
        return round_up(min(self.tokens, max(2 * share, MMA_ROWS // 2), MMA_ROWS), ROW_STEP)

    def expected_tiles(self, rows: int) -> int:
        """How many tiles of `rows` there are if the tokens choose at random."""
        active_experts = self.experts * (1 - (1 - self.k / self.all_experts) ** self.tokens)
        return math.ceil(max(active_experts, self.pairs * self.experts / self.all_experts / rows))


def _run_experts(
    x: Float[Array, "N D"],
    experts: Experts,
    top_k_ids: Int[Array, "N K"],
    routing_weights: Float[Array, "N K"],
    *,
    config: MoEConfig,
) -> Float[Array, "N D"]:
    """The kernel of `run_experts`: a sort, the inner projections, and the down projection."""
    tokens, width = x.shape
    ids = top_k_ids.reshape(-1)
    groups = Groups(tokens, top_k_ids.shape[1], experts.count, config.experts)
    outer, hidden = (round_up(size, COLUMN_STEP) for size in experts.down.shape[1:])
    inner = [pad_weight(stack, hidden, outer) for stack in experts.inner]
    down = pad_weight(experts.down, outer, hidden)

    x = to_unpacking_order(pad_to(x, outer), inner[0])
    if tokens > 1:
        x, places, table = _sort_by_expert(x, ids, groups, down.dtype)
    else:  # a lone token's experts all differ, and all read its one row
        places = None
        table = ids
    x = _grouped_matmul(x, inner, table, groups, config.expert.activation, down.dtype)
    x = to_unpacking_order(x, down)
    y = _grouped_matmul(x, [down], table, groups, activation=None, dtype=jnp.float32)[:, :width]
    y = y[None, ::ROW_STEP] if places is None else y[places.reshape(top_k_ids.shape)]
    is_local = (top_k_ids >= 0) & (top_k_ids < experts.count)
    return weighted_sum(y, routing_weights, is_local)


def _sort_by_expert(
    x: Float[Array, "N D"], ids: Int[Array, " pairs"], groups: Groups, dtype: Any
) -> tuple[Float[Array, "rows D"], Int[Array, " pairs"], Int[Array, "groups 3"]]:
    """Group the tokens by expert.

    Returns a row of `x` for each pair, the index of each pair's row, and a table of each group's
    expert, first row and size.
    """
    if held_values(1, len(ids)) > MAX_RAGGED_IDS:
        ids = pad_to(ids, round_up(len(ids), THREADS), value=groups.experts)
    block_pairs = 1 if groups.pairs <= MAX_SORTING_BLOCKS else groups.k

    def body(x: Ref, ids: Ref, rows: Ref, places: Ref, table: Ref) -> None:
        first_pair = jax.lax.axis_index("pairs") * block_pairs
        token = jax.lax.div(first_pair, groups.k)
        row = load(x.at[token]).astype(dtype)
        all_ids = load(ids)
        index = indices(ids.shape, 0, vector_layout(*ids.shape))

        def start_and_count(expert: Index, end: Index) -> tuple[Index, Index]:
            """The expert's first row, and how many of the pairs before `end` chose it."""
            is_same = (all_ids == expert) & (index < end)
            is_lower = all_ids < expert
            packed_counts = jnp.where(is_lower, 1 << COUNT_BITS, is_same.astype(jnp.int32)).sum()
            start = groups.first_row(expert, earlier_pairs=packed_counts >> COUNT_BITS)
            return start, packed_counts & ((1 << COUNT_BITS) - 1)

        @pl.loop(0, block_pairs)
        def _(offset: Index) -> None:
            pair = first_pair + offset
            expert = ids[pair]
            is_local = (expert >= 0) & (expert < groups.experts)
            start, rank = start_and_count(expert, pair)
            places[pair] = jnp.where(is_local, start + rank, 0)

            @pl.when(is_local)
            def _() -> None:
                store(rows.at[start + rank], row)

            @pl.when(pair < groups.num_groups)  # the first pairs also fill in a group's entry
            def _() -> None:
                group_expert = expert if groups.is_by_pair else pair
                first, size = start_and_count(group_expert, groups.pairs)
                if groups.is_by_pair:
                    size = jnp.where(is_local & (rank == 0), size, 0)
                for column, value in enumerate((group_expert, first, size)):
                    table[pair, column] = value

    outputs = (
        array_of(groups.rows, x.shape[1], dtype=dtype),
        array_of(groups.pairs, dtype=jnp.int32),
        array_of(groups.num_groups, 3, dtype=jnp.int32),
    )
    grid = {"pairs": groups.pairs // block_pairs}
    return launch(body, "sort_by_expert", grid, outputs)(x, ids)


def _grouped_matmul(
    x: Float[Array, "rows I"],
    stacks: Sequence[Stored],
    table: Int[Array, "groups 3"] | Int[Array, " K"],
    groups: Groups,
    activation: Activation | None,
    dtype: Any,
) -> Float[Array, "rows O"]:
    """Multiply each group's rows by its expert. For a lone token, `table` is just its ids."""
    rows = groups.tile_rows(stacks[0].dtype)
    is_one_row = len(x) == 1
    work = Product(
        x_dtype=x.dtype,
        stages_x=is_one_row or x.dtype != jnp.bfloat16,
        weights=stacks,
        count=len(stacks),
        row_tiles={rows: groups.expected_tiles(rows)},
        is_grouped=True,
    )
    tiling = best_tiling(work)
    outputs = tiling.weight.rows

    def body(x: Ref, stacks: Any, table: Ref, out: Ref, barriers: Ref) -> None:
        group = jax.lax.axis_index("group")
        first_output = pl.multiple_of(jax.lax.axis_index("outputs") * outputs, ROW_STEP)
        if groups.tokens == 1:
            expert = table[group]
            start = ROW_STEP * group
            size = ((expert >= 0) & (expert < groups.experts)).astype(jnp.int32)
        else:
            expert, start, size = (table[group, column] for column in range(3))

        @pl.loop(0, jax.lax.div(size + rows - 1, rows))
        def _(tile: Index) -> None:
            first_row = pl.multiple_of(start + tile * rows, ROW_STEP)
            weights = jax.tree.map(lambda stack: stack.at[expert], stacks)
            source = x if is_one_row else x.at[pl.ds(first_row, rows)]
            sums = multiply(tiling, source, weights, first_output, barriers)
            filled_rows = jnp.minimum(size - tile * rows, rows)

            def write(copies: Sequence[Ref]) -> None:
                @pl.loop(0, jax.lax.div(filled_rows + ROW_STEP - 1, ROW_STEP))
                def _(strip: Index) -> None:
                    row = strip * ROW_STEP
                    layout = layout_of(ROW_STEP, outputs, 4)
                    parts = [load(copy.at[pl.ds(row, ROW_STEP)], layout) for copy in copies]
                    place = pl.ds(first_row + row, ROW_STEP), pl.ds(first_output, outputs)
                    store(out.at[place], activated(parts, activation).astype(dtype))

            through_shared(sums, write)
            plgpu.commit_smem()  # the next tile's loads land where the sums just lay

    grid = {"group": groups.num_groups, "outputs": pl.cdiv(stacks[0].shape[1], outputs)}
    out = array_of(groups.rows, grid["outputs"] * outputs, dtype=dtype)
    run = launch(body, "experts", grid, out, {"barriers": barriers_for(tiling)})
    return run(x, stacks, table)


def _variant(x: Array, experts: Experts, top_k_ids: Array, *_: Any, **__: Any) -> str | None:
    form = common_format([*experts.inner, experts.down], COLUMN_STEP)
    return f"experts/{form}" if form and 0 < top_k_ids.size <= MAX_PAIRS else None


run_experts = Kernel(_run_experts, _variant)
