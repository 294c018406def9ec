"""Choosing the tiles of a product: of those that fit a block, the one modelled to be fastest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from modeling.ops.dispatch import DoesNotFitError
from modeling.ops.gpu import occupancy
from modeling.ops.gpu.launching import MAX_SHARED_BYTES, round_up
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MMA_ROWS,
    ROW_STEP,
    Landing,
    TileStream,
    codes_of,
    term_count,
)
from modeling.ops.gpu.registers import THREADS, held_values
from modeling.ops.matmul import Stored
from modeling.quantized import Quantized

MOSAIC_SHARED_BYTES = 3 * 1024  # for its reductions, the barriers and alignment
MIN_STAGES = 3  # one stage is being multiplied, so three keep two in flight
MAX_STAGES = 8
MAX_OUTPUTS = 256  # of one `wgmma`
MAX_SPLITS = 8
TILE_COLUMNS = (256, 128, COLUMN_STEP)

# How many values a thread's registers hold without spilling.
MAX_SUMS = 128
MAX_BARE_SUMS = 192  # if the sums are only stored
MAX_RELOADED_SUMS = 64  # if they are spread over the threads again, by way of shared memory
MAX_STAGED_WEIGHTS = 64
MAX_STAGED_INPUTS = 40

# Counted in the compiled loops: a step's waits and fetches, a `wgmma`, and each staged value.
STEP_INSTRUCTIONS = 90
PRODUCT_INSTRUCTIONS = 6
STAGING_INSTRUCTIONS = 4
SERIAL_SECONDS = 2e-6  # a block's first load and its stores, as the compiled kernels are modelled
# Many tilings are bound by the memory alike. These prefer the one that depends least on the
# assumed rates: it leaves few multiprocessors idle, and has room for two blocks on each.
IDLE_MARGIN = 0.3
LONE_MARGIN = 0.04


@dataclass(frozen=True)
class Tiling:
    """How a block multiplies: its tiles of `x` and of each weight, and its pipeline's depth."""

    x: TileStream
    weight: TileStream
    count: int  # of the weights that a block multiplies together
    steps: int  # of one block
    stages: int = 1
    splits: int = 1  # how many blocks divide the columns, each making a partial sum

    @property
    def sums_shape(self) -> tuple[int, int]:
        """The shape of a weight's sums in the tensor cores. It may be taller than the tile."""
        return self.x.window, self.weight.rows

    @property
    def bytes(self) -> int:
        """A block's shared memory. The sums pass through it once the tiles are done with it."""
        tiles = self.x.bytes(self.stages) + self.count * self.weight.bytes(self.stages)
        return max(tiles, 4 * self.count * math.prod(self.sums_shape))


@dataclass(frozen=True)
class Product:
    """What a launch multiplies."""

    x_dtype: Any
    stages_x: bool  # whether threads rewrite each tile of `x` before it is multiplied
    weights: Sequence[Stored]
    count: int  # of the weights that a block multiplies together
    row_tiles: dict[int, int]  # for each height that a tile may have, how many there would be
    is_grouped: bool = False  # each tile of rows has weights of its own
    may_split: bool = False
    max_sums: int = MAX_SUMS  # in each thread, unless the columns are split
    other_bytes: int = 0  # of shared memory, that a block needs besides


def best_tiling(work: Product) -> Tiling:
    """The tiling that is modelled to be fastest. Raises `DoesNotFitError` if none fits."""
    tilings = list(_fitting_tilings(work))
    if not tilings:
        raise DoesNotFitError("no tile fits a block's shared memory")
    return min(tilings, key=lambda tiling: _modelled_seconds(work, tiling))


def _fitting_tilings(work: Product) -> Iterator[Tiling]:
    """The tilings of `work` that fit a block's registers and shared memory."""
    weight = work.weights[0]
    width = weight.shape[-1]
    terms = term_count(weight.dtype)
    stages_weight = isinstance(weight, Quantized) or terms > 1
    codes_per_element = weight.codes_per_element if isinstance(weight, Quantized) else 1
    split_counts = range(1, MAX_SPLITS + 1) if work.may_split else (1,)
    for height, outputs, columns in product(work.row_tiles, _tile_widths(work), TILE_COLUMNS):
        if columns > width:
            continue
        rows = round_up(height, ROW_STEP)
        x_landing = Landing(columns, work.x_dtype) if work.stages_x else None
        weight_landing = None
        if stages_weight:
            weight_landing = Landing(columns // codes_per_element, codes_of(weight).dtype)
        x_stream = TileStream(rows, columns, terms, x_landing, window=round_up(rows, MMA_ROWS))
        weight_stream = TileStream(outputs, columns, terms, weight_landing)
        steps = math.ceil(width / columns)
        for splits in split_counts:
            if steps % splits:
                continue
            tiling = Tiling(x_stream, weight_stream, work.count, steps // splits, splits=splits)
            if _fits_registers(work, tiling, height):
                yield from _choose_stages(work, tiling)


def _tile_widths(work: Product) -> list[int]:
    """How many outputs a tile may have, widest first."""
    common = math.gcd(*(weight.shape[-2] for weight in work.weights))
    if isinstance(work.weights[0], Quantized):  # a tile must not straddle two blocks of scales
        return [size for size in (128, 64, 32, 16, 8) if common % size == 0]
    sizes = range(MAX_OUTPUTS, 0, -ROW_STEP)
    # The experts' outputs are padded, so their last tile may reach past the matrix.
    ragged = 2 * COLUMN_STEP if work.is_grouped and common > 2 * COLUMN_STEP else None
    return [size for size in sizes if common % size == 0 or size == ragged]


def _fits_registers(work: Product, tiling: Tiling, height: int) -> bool:
    """Whether a block's sums and staged tiles fit its registers without spilling."""
    x, weight = tiling.x, tiling.weight
    max_sums = MAX_BARE_SUMS if tiling.splits > 1 else work.max_sums
    if tiling.count * math.prod(tiling.sums_shape) > max_sums * THREADS:
        return False
    reloaded_rows = ROW_STEP if work.is_grouped else height
    reloaded_sums = tiling.count * held_values(reloaded_rows, weight.rows, 4)
    if reloaded_rows < MMA_ROWS and reloaded_sums > MAX_RELOADED_SUMS:
        return False
    if weight.staged_from and weight.staged_values > MAX_STAGED_WEIGHTS * THREADS:
        return False
    is_narrowest = x.columns == COLUMN_STEP
    return not x.staged_from or is_narrowest or x.staged_values <= MAX_STAGED_INPUTS * THREADS


def _choose_stages(work: Product, tiling: Tiling) -> Iterator[Tiling]:
    """The tiling with the most stages that fit half an SM, and with the most that fit it all."""
    half = occupancy.SM_SHARED_BYTES // 2 - occupancy.RESERVED_SHARED_BYTES - MOSAIC_SHARED_BYTES
    stage_counts = range(min(tiling.steps, MAX_STAGES), min(tiling.steps, MIN_STAGES) - 1, -1)
    for room in (half, MAX_SHARED_BYTES):
        for stages in stage_counts:
            staged = replace(tiling, stages=stages)
            if staged.bytes + work.other_bytes <= room:
                yield staged
                break


def _modelled_seconds(work: Product, tiling: Tiling) -> float:
    """The modelled time of the launch and of adding up its partial sums, with margins."""
    x, weight, count = tiling.x, tiling.weight, tiling.count
    heights = [height for height in work.row_tiles if round_up(height, ROW_STEP) == x.rows]
    row_tiles = work.row_tiles[heights[0]]
    outputs = sum(matrix.shape[-2] for matrix in work.weights) // count
    blocks = row_tiles * math.ceil(outputs / weight.rows) * tiling.splits

    pairs_of_terms = x.terms * (x.terms + 1) // 2
    products = count * pairs_of_terms * (x.window // MMA_ROWS) * (x.columns // 16)
    staged_values = x.staged_values + count * weight.staged_values
    staging_instructions = STAGING_INSTRUCTIONS * staged_values / THREADS
    instructions = STEP_INSTRUCTIONS + PRODUCT_INSTRUCTIONS * products + staging_instructions
    tensor_cycles = products * occupancy.product_cycles(weight.rows)
    lone_cycles = max(tensor_cycles, instructions * occupancy.LONE_ISSUE_CYCLES)
    load_wait = occupancy.LOAD_SECONDS / max(tiling.stages - 1, 1)

    weight_bytes = tiling.steps * count * weight.loaded_bytes
    sums_bytes = 4 * x.rows * weight.rows
    blocks_per_weight_tile = 1 if work.is_grouped else row_tiles
    cost = occupancy.BlockCost(
        memory_bytes=weight_bytes / blocks_per_weight_tile + sums_bytes,
        moved_bytes=weight_bytes + tiling.steps * x.loaded_bytes + sums_bytes,
        busy_cycles=tiling.steps * max(tensor_cycles, instructions * occupancy.SHARED_ISSUE_CYCLES),
        stream_seconds=tiling.steps * max(lone_cycles * occupancy.CYCLE_SECONDS, load_wait),
        serial_seconds=SERIAL_SECONDS,
    )
    shared_bytes = tiling.bytes + work.other_bytes + MOSAIC_SHARED_BYTES
    resident = min(occupancy.blocks_on_an_sm(shared_bytes), 2)  # registers always allow two
    seconds = occupancy.grid_seconds(blocks, resident, cost)
    idle_share = max(1 - blocks / occupancy.MULTIPROCESSORS, 0)
    lone_margin = LONE_MARGIN if resident == 1 else 0
    seconds *= 1 + IDLE_MARGIN * idle_share + lone_margin
    if tiling.splits > 1:
        seconds += occupancy.LAUNCH_SECONDS + blocks * sums_bytes / occupancy.BYTES_A_SECOND
    return seconds
