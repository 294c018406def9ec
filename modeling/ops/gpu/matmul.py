"""One block's tile of `x @ weight.T`, which the linear and the expert kernels share.

The activations are the tensor cores' left side, which always has 64 rows, and the weight their
right, which may have as few as 8. So even a narrow matrix is divided among all multiprocessors,
with no partial sums to join.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from modeling.config import Activation
from modeling.ops.gpu.launching import MIN_BLOCKS, Index, Ref, pipelined, prefetch, round_up
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MMA_ROWS,
    ROW_STEP,
    Stream,
    codes_of,
    dequantized,
    multiply_add,
    term_count,
    transposed,
)
from modeling.ops.gpu.registers import Layout, layout_of, load, store
from modeling.ops.matmul import Stored
from modeling.quantized import Quantized

SHARED_BYTES = 104 * 1024  # two blocks fit a multiprocessor, so one's start hides the other's end
MAX_TILE_BYTES = 192 * 1024  # where three stages need more than that; a norm's gain comes on top
MAX_STAGES, MAX_TILE_WEIGHTS, MAX_STAGED_ROWS = 8, 8192, 5120

Prepare = Callable[[Float[Array, "rows columns"], Index, Layout], Float[Array, "rows columns"]]


@dataclass(frozen=True)
class Tiling:
    x: Stream
    weight: Stream
    count: int  # of the weights that a block multiplies together
    steps: int
    stages: int

    @classmethod
    def of(
        cls,
        x: Float[Array, "R I"],
        weights: Sequence[Stored],
        count: int,
        rows: int,
        row_tiles: int,
        stages_x: bool,
    ) -> Self:
        """The widest tile that leaves enough blocks, for `row_tiles` tiles of `rows`."""
        weight, width, rows = weights[0], x.shape[1], round_up(rows, ROW_STEP)
        sizes, terms = [own.shape[-2] for own in weights], term_count(weight.dtype)
        is_quantized = isinstance(weight, Quantized)
        stages_weight = is_quantized or terms > 1
        widest = max(rows, MMA_ROWS) // (count if stages_weight or rows > MMA_ROWS else 1)
        # A tile of codes must not straddle two blocks of scales.
        widths = (128, 64, 32, 16, 8) if is_quantized else range(widest, 0, -ROW_STEP)
        fitting = [n for n in widths if n <= widest and math.gcd(*sizes) % n == 0]
        units = row_tiles * sum(sizes) // count
        enough = (n for n in fitting if units // n >= MIN_BLOCKS or n * width <= MAX_TILE_WEIGHTS)
        outputs = next(enough, fitting[-1])

        most = min(MAX_TILE_WEIGHTS // outputs // terms, width)
        most = min(most, (MAX_STAGED_ROWS // terms if stages_x else MAX_TILE_WEIGHTS) // rows)

        def in_steps_of(columns: int) -> Any:
            packed = columns // (1 + getattr(weight, "is_packed", False))
            landing = (packed, codes_of(weight).dtype) if stages_weight else None
            streams = (
                Stream(rows, columns, terms, (columns, x.dtype) if stages_x else None, MMA_ROWS),
                Stream(outputs, columns, terms, landing),
            )
            steps = pl.cdiv(width, columns)
            each = [cls(*streams, count, steps, n) for n in range(min(steps, MAX_STAGES), 0, -1)]
            return next(own for own in each if own.bytes <= SHARED_BYTES or own.stages <= 3)

        wide = (in_steps_of(columns) for columns in (256, 128) if columns <= most)
        return next((own for own in wide if own.bytes <= MAX_TILE_BYTES), in_steps_of(COLUMN_STEP))

    @property
    def bytes(self) -> int:
        sums = 4 * MMA_ROWS * self.weight.rows * (self.x.rows <= MMA_ROWS)
        return self.x.bytes(self.stages) + self.count * (self.weight.bytes(self.stages) + sums)

    def scratch(self) -> dict[str, Any]:
        sums = plgpu.SMEM((self.count, MMA_ROWS, self.weight.rows), jnp.float32)
        return {
            "inputs": self.x.scratch(self.stages),
            "matrices": [self.weight.scratch(self.stages) for _ in range(self.count)],
            "barriers": plgpu.Barrier(num_arrivals=1 + self.count, num_barriers=self.stages),
            "sums": sums if self.x.rows <= MMA_ROWS else None,
        }

    def multiply(
        self,
        x: Ref,
        weights: Sequence[Any],
        first_output: Index,
        scratch: dict[str, Any],
        prepare: Callable[[], Prepare] | None = None,
    ) -> list[Float[Array, "rows outputs"]]:
        """`x` times the tile of each weight, in the tensor cores' layout and with their 64 rows.

        `prepare` runs while the first loads are in flight, and gives what to do to a staged `x`.
        """
        barriers, columns = scratch["barriers"], self.x.columns
        outputs = pl.ds(first_output, self.weight.rows)
        pairs = list(zip(weights, scratch["matrices"], strict=True))

        def fetch(step: Index, slot: Index) -> None:
            size = self.weight.staged_from[0] if self.weight.staged_from else columns
            for weight, own in pairs:
                source = codes_of(weight).at[outputs, pl.ds(step * size, size)]
                self.weight.fetch(source, own, slot, barriers.at[slot])
            source = x.at[:, pl.ds(step * columns, columns)]
            self.x.fetch(source, scratch["inputs"], slot, barriers.at[slot])

        def stage(step: Index, slot: Index, change: Prepare | None) -> None:
            if self.x.staged_from:
                layout = layout_of(self.x.rows, COLUMN_STEP, 16 // x.dtype.itemsize)
                values = load(scratch["inputs"][0].at[slot], layout)
                self.x.stage(
                    scratch["inputs"], step, change(values, step, layout) if change else values
                )
            for weight, own in pairs if self.weight.staged_from else ():
                if isinstance(weight, Quantized):
                    values = dequantized(own[0].at[slot], weight, first_output, step * columns)
                else:
                    values = load(own[0].at[slot], layout_of(self.weight.rows, COLUMN_STEP, 4))
                self.weight.stage(own, step, values)
            if self.x.staged_from or self.weight.staged_from:
                plgpu.commit_smem()

        def accumulate(*totals: Ref) -> list[Array]:
            prefetch(self.steps, barriers, fetch)
            change = prepare and prepare()

            def consume(step: Index, slot: Index, _: None) -> None:
                stage(step, slot, change)
                left = self.x.operand(scratch["inputs"], step, slot)
                running = sum(
                    multiply_add(total, left, transposed(self.weight.operand(own, step, slot)))
                    for total, (_, own) in zip(totals, pairs, strict=True)
                )
                plgpu.wgmma_wait(running)

            pipelined(self.steps, barriers, fetch, consume, None)
            return [total[...] for total in totals]

        shape = (max(self.x.rows, MMA_ROWS), self.weight.rows)
        return pl.run_scoped(accumulate, *[plgpu.ACC(shape, jnp.float32)] * self.count)


def shared(sums: Sequence[Float[Array, "rows outputs"]], scratch: dict[str, Any]) -> list[Ref]:
    """What `multiply` gave, in shared memory."""
    for index, own in enumerate(sums):
        store(scratch["sums"].at[index], own)
    return [scratch["sums"].at[index] for index in range(len(sums))]


def activated(sums: Sequence[Float[Array, "R O"]], activation: Activation | None) -> Array:
    """The activation of the first of `sums`, times the second if there is one."""
    x = sums[0]
    match activation:
        case "silu":
            x *= jax.nn.sigmoid(x)
        case "relu2":
            x = jnp.square(jnp.maximum(x, 0))
        case "gelu":
            x *= 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)
        case "gelu_tanh":
            x = jax.nn.gelu(x, approximate=True)
    return x * sums[1] if len(sums) > 1 else x
