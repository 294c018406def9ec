"""One block's tile of `x @ weight.T`, which the linear and the expert kernels share.

The activations are the tensor cores' left side, which has rows by the 64, and the weight their
right, which may have as few as 8. So even a narrow matrix is divided among all multiprocessors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from modeling.config import Activation
from modeling.ops.gpu.launching import Index, Ref, pipelined, prefetch
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    TileBuffers,
    codes_of,
    dequantize_tile,
    multiply_add,
    transpose_terms,
)
from modeling.ops.gpu.registers import Layout, layout_of, load, store
from modeling.ops.gpu.tiling import Tiling
from modeling.quantized import Quantized

T = TypeVar("T")
# From a tile of `x`, its step and its layout to the tile that is multiplied.
TileTransform = Callable[
    [Float[Array, "rows columns"], Index, Layout], Float[Array, "rows columns"]
]


def barriers_for(tiling: Tiling) -> Any:
    """The barriers that `multiply` needs: one for each stage, awaiting `x` and each weight."""
    return plgpu.Barrier(num_arrivals=1 + tiling.count, num_barriers=tiling.stages)


def multiply(
    tiling: Tiling,
    x: Ref,
    weights: Sequence[Any],
    first_output: Index,
    barriers: Ref,
    first_step: Index = 0,
    prepare: Callable[[], TileTransform] | None = None,
) -> list[Float[Array, "window outputs"]]:
    """`x` times the tile of each weight, in the tensor cores' layout and with all their rows.

    `prepare` runs while the first loads are in flight, and returns a transform for each staged
    tile of `x`. The tiles' shared memory is free again afterwards.
    """
    columns = tiling.x.columns
    outputs = pl.ds(first_output, tiling.weight.rows)

    def accumulate(
        x_buffers: TileBuffers, weight_buffers: Sequence[TileBuffers], totals: Sequence[Ref]
    ) -> list[Array]:
        def fetch(step: Index, slot: Index) -> None:
            size = tiling.weight.staged_from.columns if tiling.weight.staged_from else columns
            for weight, buffers in zip(weights, weight_buffers, strict=True):
                source = codes_of(weight).at[outputs, pl.ds((first_step + step) * size, size)]
                tiling.weight.fetch(source, buffers, slot, barriers.at[slot])
            source = x.at[:, pl.ds((first_step + step) * columns, columns)]
            tiling.x.fetch(source, x_buffers, slot, barriers.at[slot])

        def stage_x(step: Index, slot: Index) -> None:
            layout = layout_of(tiling.x.rows, COLUMN_STEP, 16 // x.dtype.itemsize)
            values = load(x_buffers.landing.at[slot], layout)
            if transform:
                values = transform(values, step, layout)
            tiling.x.stage(x_buffers, step, values)

        def stage_weights(step: Index, slot: Index) -> None:
            for weight, buffers in zip(weights, weight_buffers, strict=True):
                landed = buffers.landing.at[slot]
                if isinstance(weight, Quantized):
                    first_column = (first_step + step) * columns
                    values = dequantize_tile(landed, weight, first_output, first_column)
                else:
                    values = load(landed, layout_of(tiling.weight.rows, COLUMN_STEP, 4))
                tiling.weight.stage(buffers, step, values)

        def consume(step: Index, slot: Index, _: None) -> None:
            if tiling.x.staged_from:
                stage_x(step, slot)
            if tiling.weight.staged_from:
                stage_weights(step, slot)
            if tiling.x.staged_from or tiling.weight.staged_from:
                plgpu.commit_smem()
            left = tiling.x.operand(x_buffers, step, slot)
            started = 0
            for total, buffers in zip(totals, weight_buffers, strict=True):
                right = transpose_terms(tiling.weight.operand(buffers, step, slot))
                started += multiply_add(total, left, right)
            plgpu.wgmma_wait(started)  # for the previous step's products, while this one's run on

        prefetch(tiling.steps, barriers, fetch)
        transform = prepare() if prepare else None
        pipelined(tiling.steps, barriers, fetch, consume, None)
        return [total[...] for total in totals]

    def with_accumulators(
        x_buffers: TileBuffers, weight_buffers: Sequence[TileBuffers]
    ) -> list[Array]:
        totals = [plgpu.ACC(tiling.sums_shape, jnp.float32) for _ in weights]
        return pl.run_scoped(partial(accumulate, x_buffers, weight_buffers), totals)

    weight_buffers = [tiling.weight.scratch(tiling.stages) for _ in weights]
    return pl.run_scoped(with_accumulators, tiling.x.scratch(tiling.stages), weight_buffers)


def through_shared(matrices: Any, use: Callable[[Any], T]) -> T:
    """Call `use` on a copy in shared memory of a matrix, or of a list of them.

    Registers cannot be cut by rows, and shared memory can.
    """

    def run(copies: Any) -> T:
        jax.tree.map(lambda matrix, copy: store(copy, matrix), matrices, copies)
        return use(copies)

    buffers = jax.tree.map(lambda matrix: plgpu.SMEM(matrix.shape, matrix.dtype), matrices)
    return pl.run_scoped(run, buffers)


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
