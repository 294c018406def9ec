"""Linear layers in one launch: norm, products, bias, activation and residual."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from modeling.config import Activation
from modeling.ops.dispatch import Kernel
from modeling.ops.gpu.launching import Index, Ref, array_of, launch, padded, round_up
from modeling.ops.gpu.matmul import Prepare, Tiling, activated, shared
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MMA_ROWS,
    ROW_STEP,
    format_of,
    tiled,
    common_format,
    unpacking_order,
)
from modeling.ops.gpu.registers import Layout, each_column, each_row, filled, layout_of, load, store, vector_layout
from modeling.ops.linear import Linear, Norm, normed

FEW_ROWS, MANY_ROWS = 8, 512
MAX_OUTPUTS = 2**15  # beside the reading of a vocabulary's head, fusing saves nothing
# Every block norms its rows again. Past this many values, a launch of its own costs less.
MAX_NORMED_VALUES = 40 * 1024


def _fused(
    x: Float[Array, "*rows I"],
    layers: Sequence[Linear],
    norm: Norm | None = None,
    residual: Float[Array, "*rows O"] | None = None,
    activation: Activation | None = None,
    dtype: Any = jnp.float32,
) -> list[Float[Array, "*rows _"]]:
    """An output for each layer or, with an `activation`, one for them all."""
    lead, width = x.shape[:-1], x.shape[-1]
    sizes = [layer.weight.shape[0] for layer in layers][: 1 if activation else None]
    layers = [_tiled(layer) for layer in layers]
    weight, x = layers[0].weight, x.reshape(-1, width)
    rows = _tile_rows(len(x), format_of(weight))
    if norm and (rows * width > MAX_NORMED_VALUES or len(x) >= MANY_ROWS or format_of(weight) == "int4"):
        x, norm = normed(x, norm).astype(weight.dtype), None
    elif rows > MMA_ROWS:
        x = x.astype(weight.dtype)
    x = unpacking_order(padded(x, weight.shape[1]), weight)

    groups = [layers] if activation else [[layer] for layer in layers]
    row_tiles = pl.cdiv(len(x), rows)
    stages_x = bool(norm or len(x) % ROW_STEP) or x.dtype != jnp.bfloat16 or format_of(weight) == "float32"
    tiling = Tiling.of(x, [own.weight for own in layers], len(groups[0]), rows, row_tiles, stages_x)
    outputs = [array_of(len(x), group[0].weight.shape[0], dtype=dtype) for group in groups]
    starts = list(accumulate((own.shape[1] // tiling.weight.rows for own in outputs), initial=0))
    scratch = tiling.scratch()
    if norm:
        scratch["scales"] = plgpu.SMEM((tiling.x.rows,), jnp.float32)
        scratch["gain"] = plgpu.SMEM((tiling.steps * tiling.x.columns,), jnp.float32)
        norm = norm.replace(gain=padded(norm.gain, x.shape[1]))
    if residual is not None:
        residual = padded(residual.reshape(len(x), -1), outputs[0].shape[1])

    def body(x: Ref, groups: Any, norm: Any, residual: Ref, *outputs: Ref, **scratch: Any) -> None:
        block = jax.lax.axis_index("outputs")
        # The last tile overlaps the one before it, and writes the same values there.
        first_row = jnp.minimum(jax.lax.axis_index("rows") * rows, x.shape[0] - rows)
        own_rows = pl.ds(first_row if stages_x else pl.multiple_of(first_row, ROW_STEP), rows)
        prepare = norm and partial(_norming, x.at[own_rows], norm, width, tiling, scratch)

        def run(group: Sequence[Linear], output: Ref, start: int) -> None:
            first = pl.multiple_of((block - start) * tiling.weight.rows, ROW_STEP)
            columns, weights = pl.ds(first, tiling.weight.rows), [own.weight for own in group]
            sums = tiling.multiply(x.at[own_rows], weights, first, scratch, prepare)
            layout = plgpu.Layout.WGMMA
            if rows < MMA_ROWS:  # a few threads hold the rows that count, so deal those out again
                layout = layout_of(rows, tiling.weight.rows, 4)
                sums = [load(own.at[:rows], layout) for own in shared(sums, scratch)]
            for index, layer in enumerate(group):
                if layer.bias is not None:
                    bias = load(layer.bias.at[columns], layout.reduce(0))
                    sums[index] += each_column(bias, rows, layout)
            y = activated(sums, activation)
            if residual is not None:
                y += load(residual.at[own_rows, columns], layout)
            output[own_rows, columns] = y.astype(output.dtype)

        for group, output, start, end in zip(groups, outputs, starts, starts[1:], strict=False):
            pl.when((block >= start) & (block < end))(partial(run, group, output, start))

    grid = {"outputs": starts[-1], "rows": row_tiles}
    results = launch(body, "linear", grid, outputs, scratch)(x, groups, norm, residual)
    return [y[:, :size].reshape(*lead, size) for y, size in zip(results, sizes, strict=True)]


def _tile_rows(count: int, form: str | None) -> int:
    if count >= MANY_ROWS and count % ROW_STEP == 0 and form != "float32":
        return 2 * MMA_ROWS
    return min(round_up(pl.cdiv(count, pl.cdiv(count, MMA_ROWS)), ROW_STEP), count)


def _tiled(layer: Linear) -> Linear:
    outputs, width = map(round_up, layer.weight.shape, (ROW_STEP, COLUMN_STEP))
    bias = None if layer.bias is None else padded(layer.bias, outputs)
    return Linear(tiled(layer.weight, outputs, width), bias)


def _norming(x: Ref, norm: Any, width: int, tiling: Tiling, scratch: dict[str, Any]) -> Prepare:
    """Measure the rows of `x`, and give the function that norms a tile of them."""
    (rows, size), columns = x.shape, tiling.x.columns
    # Several spans' loads are in flight at once, as far as the registers allow.
    spans = (n for n in range(size, 0, -COLUMN_STEP) if size % n == 0)
    span = next((n for n in spans if round_up(rows, 4) * n <= 12288), COLUMN_STEP)
    layout = layout_of(rows, span, 4)

    def add_squares(index: Index, total: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return total + jnp.square(load(x.at[:, pl.ds(index * span, span)], layout)).sum(axis=1)

    gain = load(norm.gain)
    zeros = filled((rows,), 0.0, layout.reduce(1))
    squares = jax.lax.fori_loop(0, size // span, add_squares, zeros)
    store(scratch["scales"].at[:rows], jax.lax.rsqrt(squares / width + norm.eps))
    scratch["gain"][:size] = gain
    if excess := scratch["gain"].shape[0] - size:
        scratch["gain"][size:] = filled((excess,), 0.0, vector_layout(excess))

    def change(values: Array, step: Index, layout: Layout) -> Array:
        scales = load(scratch["scales"], layout.reduce(1))
        gain = load(scratch["gain"].at[pl.ds(step * columns, columns)], layout.reduce(0))
        return values * each_row(scales, columns, layout) * each_column(gain, len(values), layout)

    return change


def _variant(x: Float[Array, "*rows I"], layers: Sequence[Linear]) -> str | None:
    form = common_format([layer.weight for layer in layers], ROW_STEP)
    is_head = form in ("bfloat16", "float32") and layers[0].weight.shape[0] > MAX_OUTPUTS
    if form is None or is_head or not x.size:
        return None
    count = x.size // x.shape[-1]
    rows = "few" if count <= FEW_ROWS else "some" if count < MANY_ROWS else "many"
    return f"linear/{form}/{rows}_rows"


def _mlp(
    x: Float[Array, "*rows I"],
    inner: Sequence[Linear],
    down: Linear,
    norm: Norm | None,
    residual: Float[Array, "*rows O"] | None,
    *,
    activation: Activation,
) -> Float[Array, "*rows O"]:
    (hidden,) = _fused(x, inner, norm, None, activation, down.weight.dtype)
    return _fused(hidden, [down], None, residual)[0]


project = Kernel(_fused, lambda x, layers, *_: _variant(x, layers))
linear = Kernel(
    lambda x, layer, residual=None: _fused(x, [layer], None, residual)[0],
    lambda x, layer, *_: _variant(x, [layer]),
)
mlp = Kernel(_mlp, lambda x, inner, down, *_, **__: _variant(x, [*inner, down]))
