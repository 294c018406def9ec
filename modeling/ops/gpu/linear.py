"""Linear layers in one launch: norm, products, bias, activation and residual."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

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
    common_format,
    format_of,
    tiled,
    unpacking_order,
)
from modeling.ops.gpu.registers import (
    WARPS,
    Layout,
    each_column,
    each_row,
    filled,
    layout_of,
    load,
    store,
    vector_layout,
)
from modeling.ops.linear import Linear, Norm, normed
from modeling.ops.matmul import Stored

FEW_ROWS, MANY_ROWS, STRIP_COLUMNS = 8, 512, 16
MAX_OUTPUTS = 2**15  # beside the reading of a vocabulary's head, fusing saves nothing
# Every block norms its rows again. Past this many values, a launch of its own costs less.
MAX_NORMED_VALUES = 40 * 1024
MAX_MEASURED_VALUES = 12 * 1024  # whose loads are in flight at once


class Extras(NamedTuple):
    """What a launch does beside its products.

    A norm can also be divided between two launches. The first is given `next_gain`, and adds two
    outputs: its own times that gain, and each tile's sums of squares. The second is given those
    `squares`, and scales its products by them.
    """

    norm: Norm | None = None
    residual: Float[Array, "R O"] | None = None
    next_gain: Float[Array, " O"] | None = None
    squares: Float[Array, "row_tiles tiles rows"] | None = None


def _fused(
    x: Float[Array, "*rows I"],
    layers: Sequence[Linear],
    extras: Extras,
    activation: Activation | None = None,
    dtype: Any = jnp.float32,
) -> list[Float[Array, "*rows _"]]:
    """An output for each layer or, with an `activation`, one for them all."""
    lead, width = x.shape[:-1], x.shape[-1]
    sizes = [layer.weight.shape[0] for layer in layers][: 1 if activation else None]
    layers, x = [_tiled(layer) for layer in layers], x.reshape(-1, width)
    weight = cast(Stored, layers[0].weight)
    form = format_of(weight)
    rows = _tile_rows(len(x), form)
    if (norm := extras.norm) and extras.squares is None:
        if rows * width > MAX_NORMED_VALUES or len(x) >= MANY_ROWS or form == "int4":
            x, extras = normed(x, norm).astype(weight.dtype), extras._replace(norm=None)
        else:
            extras = extras._replace(norm=norm.replace(gain=padded(norm.gain, weight.shape[1])))
    if extras.residual is not None:
        residual = extras.residual.reshape(len(x), -1)
        extras = extras._replace(residual=padded(residual, weight.shape[0]))
    x = unpacking_order(padded(x, weight.shape[1]), weight)
    groups = [layers] if activation else [[layer] for layer in layers]
    x = x.astype(weight.dtype) if rows > MMA_ROWS else x
    results = _launch(x, groups, extras, rows, width, activation, dtype)
    outputs = [y[:, :size].reshape(*lead, size) for y, size in zip(results, sizes, strict=False)]
    return outputs + results[len(sizes) :]


def _launch(
    x: Float[Array, "R I"],
    groups: Sequence[Sequence[Linear]],
    extras: Extras,
    rows: int,
    width: int,
    activation: Activation | None,
    dtype: Any,
) -> list[Array]:
    """A block makes one tile of one group's output. `width` leaves out the padding of `x`."""
    weights = [cast(Stored, own.weight) for group in groups for own in group]
    row_tiles = pl.cdiv(len(x), rows)
    norms_x = extras.norm is not None and extras.squares is None
    is_ready = x.dtype == weights[0].dtype == "bfloat16" and len(x) % ROW_STEP == 0 and not norms_x
    tiling = Tiling.of(x, weights, len(groups[0]), rows, row_tiles, stages_x=not is_ready)
    size = tiling.weight.rows
    outputs = [array_of(len(x), group[0].weight.shape[0], dtype=dtype) for group in groups]
    starts = list(accumulate((own.shape[1] // size for own in outputs), initial=0))
    if extras.next_gain is not None:
        outputs.append(array_of(*outputs[0].shape, dtype=jnp.bfloat16))
        outputs.append(array_of(row_tiles, starts[1], rows))
    scratch, overlap = tiling.scratch(), row_tiles * rows - len(x)
    if overlap:
        strip = size if rows < MMA_ROWS else math.gcd(size, STRIP_COLUMNS)
        scratch["strip"] = plgpu.SMEM((rows, strip), jnp.float32)
    if norms_x:
        scratch["scales"] = plgpu.SMEM((tiling.x.rows,), jnp.float32)
        scratch["gain"] = plgpu.SMEM((tiling.steps * tiling.x.columns,), jnp.float32)

    def body(x: Ref, groups: Any, extras: Any, *outputs: Ref, **scratch: Any) -> None:
        block, row_tile = jax.lax.axis_index("outputs"), jax.lax.axis_index("rows")
        first_row = jnp.minimum(row_tile * rows, x.shape[0] - rows)
        own_rows = pl.ds(pl.multiple_of(first_row, ROW_STEP) if is_ready else first_row, rows)
        prepare = partial(_norming, x.at[own_rows], extras.norm, width, tiling, scratch)

        def write(out: Ref, y: Float[Array, "rows size"]) -> None:
            # The last tile may start inside the one before it, and leaves it the shared rows.
            @pl.when(not overlap or row_tile < row_tiles - 1)
            def _() -> None:
                store(out, y.astype(out.dtype))

            if overlap:
                last = partial(_store_from, overlap, out, y, scratch["strip"])
                pl.when(row_tile == row_tiles - 1)(last)

        def run(group: Sequence[Linear], output: Ref, start: int) -> None:
            first = pl.multiple_of((block - start) * size, ROW_STEP)
            columns, weights = pl.ds(first, size), [layer.weight for layer in group]
            sums = tiling.multiply(
                x.at[own_rows], weights, first, scratch, prepare if norms_x else None
            )
            layout = plgpu.Layout.WGMMA
            if rows < MMA_ROWS:  # a few threads hold the rows that count, so deal those out again
                layout = layout_of(rows, size, 4)
                sums = [load(own.at[:rows], layout) for own in shared(sums, scratch)]

            def by_column(vector: Ref) -> Float[Array, "rows size"]:
                return each_column(load(vector.at[columns], layout.reduce(0)), rows, layout)

            if extras.squares is not None:
                tiles = (extras.squares.at[row_tile, n] for n in range(extras.squares.shape[1]))
                squares = sum(load(tile, layout.reduce(1)) for tile in tiles)
                scales = each_row(jax.lax.rsqrt(squares / width + extras.norm.eps), size, layout)
                sums = [own * scales for own in sums]
            for index, layer in enumerate(group):
                if layer.bias is not None:
                    sums[index] += by_column(layer.bias)
            y = activated(sums, activation)
            if extras.residual is not None:
                y += load(extras.residual.at[own_rows, columns], layout)
            write(output.at[own_rows, columns], y)
            if extras.next_gain is not None:
                write(outputs[1].at[own_rows, columns], y * by_column(extras.next_gain))
                store(outputs[2].at[row_tile, block], jnp.sum(y * y, axis=1))

        for group, output, start, end in zip(groups, outputs, starts, starts[1:], strict=False):
            pl.when((block >= start) & (block < end))(partial(run, group, output, start))

    grid = {"outputs": starts[-1], "rows": row_tiles}
    return list(launch(body, "linear", grid, outputs, scratch)(x, groups, extras))


def _store_from(first_row: int, out: Ref, y: Float[Array, "rows size"], strip: Ref) -> None:
    """Registers cannot be sliced by rows, so they pass through shared memory."""
    for start in range(0, y.shape[1], columns := strip.shape[1]):
        store(strip, y if y.shape == strip.shape else y[:, start : start + columns])
        kept = load(strip.at[first_row:]).astype(out.dtype)
        store(out.at[first_row:, start : start + columns], kept)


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
    spans = (n for n in range(size, 0, -COLUMN_STEP) if size % n == 0)
    span = next((n for n in spans if round_up(rows, WARPS) * n <= MAX_MEASURED_VALUES), COLUMN_STEP)
    layout = layout_of(rows, span, 4)

    def add_squares(index: Index, total: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return total + jnp.square(load(x.at[:, pl.ds(index * span, span)], layout)).sum(axis=1)

    gain, zeros = load(norm.gain), filled((rows,), 0.0, layout.reduce(1))
    squares = jax.lax.fori_loop(0, size // span, add_squares, zeros)
    store(scratch["scales"].at[:rows], jax.lax.rsqrt(squares / width + norm.eps))
    store(scratch["gain"].at[:size], gain)
    if excess := scratch["gain"].shape[0] - size:
        store(scratch["gain"].at[size:], filled((excess,), 0.0, vector_layout(excess)))

    def change(values: Array, step: Index, layout: Layout) -> Array:
        scales = load(scratch["scales"], layout.reduce(1))
        gain = load(scratch["gain"].at[pl.ds(step * columns, columns)], layout.reduce(0))
        return values * each_row(scales, columns, layout) * each_column(gain, len(values), layout)

    return change


def _project(x: Array, layers: Sequence[Linear], norm: Norm | None = None) -> list[Array]:
    return _fused(x, layers, Extras(norm))


def _linear(x: Array, layer: Linear, residual: Array | None = None) -> Array:
    return _fused(x, [layer], Extras(residual=residual))[0]


def _mlp(
    x: Array,
    inner: Sequence[Linear],
    down: Linear,
    norm: Norm | None,
    residual: Array | None,
    squares: Array | None = None,
    *,
    activation: Activation,
) -> Array:
    dtype = cast(Stored, down.weight).dtype
    (hidden,) = _fused(x, inner, Extras(norm, squares=squares), activation, dtype)
    return _linear(hidden, down, residual)


def _linear_then_mlp(
    x: Array,
    layer: Linear,
    residual: Array,
    inner: Sequence[Linear],
    down: Linear,
    norm: Norm,
    *,
    activation: Activation,
) -> Array:
    y, gained, squares = _fused(x, [layer], Extras(residual=residual, next_gain=norm.gain))
    return _mlp(gained.reshape(y.shape), inner, down, norm, y, squares, activation=activation)


def _variant(x: Float[Array, "*rows I"], layers: Sequence[Linear]) -> str | None:
    form = common_format([layer.weight for layer in layers], ROW_STEP)
    is_head = form in ("bfloat16", "float32") and layers[0].weight.shape[0] > MAX_OUTPUTS
    if form is None or is_head or not x.size:
        return None
    count = x.size // x.shape[-1]
    rows = "few" if count <= FEW_ROWS else "some" if count < MANY_ROWS else "many"
    return f"linear/{form}/{rows}_rows"


def _divided_norm_variant(
    x: Array,
    layer: Linear,
    residual: Array,
    inner: Sequence[Linear],
    down: Linear,
    *_: Any,
    **__: Any,
) -> str | None:
    """Fewer rows are normed by the launch that multiplies them."""
    variant = _variant(x, [layer, *inner, down])
    is_whole = layer.weight.shape[0] % COLUMN_STEP == 0
    return (
        variant
        if is_whole and variant in ("linear/bfloat16/many_rows", "linear/int8/many_rows")
        else None
    )


project = Kernel(_project, lambda x, layers, *_: _variant(x, layers))
linear = Kernel(_linear, lambda x, layer, *_: _variant(x, [layer]))
mlp = Kernel(_mlp, lambda x, inner, down, *_, **__: _variant(x, [*inner, down]))
linear_then_mlp = Kernel(_linear_then_mlp, _divided_norm_variant)
