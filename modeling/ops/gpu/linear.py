"""Linear layers in one launch: norm, products, bias, activation and residual."""

import math
from collections.abc import Sequence
from functools import partial, reduce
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
from modeling.ops.gpu.matmul import Prepare, activated, barriers_for, multiply, through_shared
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
from modeling.ops.gpu.tiling import MAX_BARE_SUMS, MAX_SUMS, Product, Tiling, best_tiling
from modeling.ops.linear import Linear, Norm, normed
from modeling.ops.matmul import Stored
from modeling.quantized import Quantized

FEW_ROWS, MANY_ROWS = 8, 512
TALL_TILES = (128, 192, 256)
MAX_OUTPUTS = 2**15  # beside the reading of a vocabulary's head, fusing saves nothing
# So many rows and weights are bound by arithmetic. cuBLAS's blocks share their loads; ours do not.
LIBRARY_ROWS, LIBRARY_WEIGHTS = 256, 2**23
# Every block norms and rounds its rows again. Past so many values, another launch costs less.
MAX_NORMED_VALUES = 24 * 1024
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
    if rows > MMA_ROWS or rows * width > MAX_NORMED_VALUES:
        x = x.astype(weight.dtype)
    tiling = _tiling(x, groups, extras, rows, activation)
    if tiling.splits > 1:
        results = [_in_splits(x, layers[0], extras.residual, tiling).astype(dtype)]
    else:
        results = _launch(x, groups, extras, tiling, width, activation, dtype)
    outputs = [y[:, :size].reshape(*lead, size) for y, size in zip(results, sizes, strict=False)]
    return outputs + results[len(sizes) :]


def _tiling(
    x: Float[Array, "R I"],
    groups: Sequence[Sequence[Linear]],
    extras: Extras,
    rows: int,
    activation: Activation | None,
) -> Tiling:
    """Choose among tiles of `rows`, and taller ones where those are possible."""
    weights = [cast(Stored, layer.weight) for group in groups for layer in group]
    norms_x = extras.norm is not None and extras.squares is None
    is_ready = x.dtype == weights[0].dtype == "bfloat16" and len(x) % ROW_STEP == 0 and not norms_x
    # The two launches that divide a norm must have the same tiles of rows.
    is_plain = extras.norm is None and extras.next_gain is None
    taller = [height for height in TALL_TILES if is_ready and is_plain and rows < height <= len(x)]
    has_bias = any(layer.bias is not None for group in groups for layer in group)
    if is_plain and extras.residual is None and not has_bias and not activation:
        max_sums = MAX_BARE_SUMS
    elif extras.next_gain is not None and isinstance(weights[0], Quantized):
        max_sums = MAX_SUMS // 2  # with three outputs and the scales' addresses, more would spill
    else:
        max_sums = MAX_SUMS
    gain_bytes = 4 * (round_up(x.shape[1], 256) + MMA_ROWS) if norms_x else 0
    work = Product(
        x.dtype,
        not is_ready,
        weights,
        len(groups[0]),
        {height: pl.cdiv(len(x), height) for height in (rows, *taller)},
        may_split=is_plain and len(weights) == 1 and not activation,
        max_sums=max_sums,
        other_bytes=gain_bytes,
    )
    return best_tiling(work)


def _in_splits(
    x: Float[Array, "R I"], layer: Linear, residual: Float[Array, "R O"] | None, tiling: Tiling
) -> Float[Array, "R O"]:
    """The layer as a sum over parts of the columns, which XLA adds up in one launch."""
    (parts,) = _launch(x, [[Linear(layer.weight)]], Extras(), tiling, x.shape[1], None, jnp.float32)
    terms = [*jnp.unstack(parts), layer.bias, residual]
    return reduce(jnp.add, [term for term in terms if term is not None])


def _launch(
    x: Float[Array, "R I"],
    groups: Sequence[Sequence[Linear]],
    extras: Extras,
    tiling: Tiling,
    width: int,
    activation: Activation | None,
    dtype: Any,
) -> list[Array]:
    """A block makes one tile of one group's output. `width` leaves out the padding of `x`."""
    rows, size = min(tiling.x.rows, len(x)), tiling.weight.rows
    row_tiles = pl.cdiv(len(x), rows)
    overlap = row_tiles * rows - len(x)
    norms_x = extras.norm is not None and extras.squares is None
    lead = (tiling.splits, len(x)) if tiling.splits > 1 else (len(x),)
    outputs = [array_of(*lead, group[0].weight.shape[0], dtype=dtype) for group in groups]
    starts = list(accumulate((output.shape[-1] // size for output in outputs), initial=0))
    if extras.next_gain is not None:
        outputs.append(array_of(*outputs[0].shape, dtype=jnp.bfloat16))
        outputs.append(array_of(row_tiles, starts[1], rows))
    scratch: dict[str, Any] = {"barriers": barriers_for(tiling)}
    if norms_x:
        scratch["scales"] = plgpu.SMEM((tiling.x.rows,), jnp.float32)
        scratch["gain"] = plgpu.SMEM((tiling.steps * tiling.x.columns,), jnp.float32)

    def body(x: Ref, groups: Any, extras: Any, *outputs: Ref, **scratch: Any) -> None:
        split, block, row_tile = map(jax.lax.axis_index, ("split", "outputs", "rows"))
        first_row = jnp.minimum(row_tile * rows, x.shape[0] - rows)
        if not tiling.x.staged_from:
            first_row = pl.multiple_of(first_row, ROW_STEP)
        tile_rows = pl.ds(first_row, rows)
        norming = partial(_norming, x.at[tile_rows], extras.norm, width, tiling, scratch)

        def write(out: Ref, y: Float[Array, "rows size"]) -> None:
            # The last tile may start inside the one before it, and leaves it the shared rows.
            @pl.when(not overlap or row_tile < row_tiles - 1)
            def _() -> None:
                store(out, y.astype(out.dtype))

            if overlap:
                last = partial(through_shared, y, partial(_copy_from, overlap, out))
                pl.when(row_tile == row_tiles - 1)(last)

        def run(group: Sequence[Linear], output: Ref, start: int) -> None:
            first = pl.multiple_of((block - start) * size, ROW_STEP)
            columns, weights = pl.ds(first, size), [layer.weight for layer in group]
            sums = multiply(
                tiling,
                x.at[tile_rows],
                weights,
                first,
                scratch["barriers"],
                first_step=split * tiling.steps if tiling.splits > 1 else 0,
                prepare=norming if norms_x else None,
            )
            layout = plgpu.Layout.WGMMA
            if rows < MMA_ROWS:  # a few threads hold the rows that count, so deal those out again
                layout = layout_of(rows, size, 4)
                sums = [through_shared(y, lambda copy: load(copy.at[:rows], layout)) for y in sums]

            def by_column(vector: Ref) -> Float[Array, "rows size"]:
                return each_column(load(vector.at[columns], layout.reduce(0)), rows, layout)

            if extras.squares is not None:
                tiles = (extras.squares.at[row_tile, n] for n in range(extras.squares.shape[1]))
                squares = sum(load(tile, layout.reduce(1)) for tile in tiles)
                scales = each_row(jax.lax.rsqrt(squares / width + extras.norm.eps), size, layout)
                sums = [y * scales for y in sums]
            for index, layer in enumerate(group):
                if layer.bias is not None:
                    sums[index] += by_column(layer.bias)
            y = activated(sums, activation)
            if extras.residual is not None:
                y += load(extras.residual.at[tile_rows, columns], layout)
            if tiling.splits > 1:
                output = output.at[split]
            write(output.at[tile_rows, columns], y)
            if extras.next_gain is not None:
                write(outputs[1].at[tile_rows, columns], y * by_column(extras.next_gain))
                store(outputs[2].at[row_tile, block], jnp.sum(y * y, axis=1))

        for group, output, start, end in zip(groups, outputs, starts, starts[1:], strict=False):
            pl.when((block >= start) & (block < end))(partial(run, group, output, start))

    grid = {"split": tiling.splits, "outputs": starts[-1], "rows": row_tiles}
    return list(launch(body, "linear", grid, outputs, scratch)(x, groups, extras))


def _copy_from(first_row: int, out: Ref, source: Ref) -> None:
    """Copy the rows from `first_row` on, a few at a time so that the registers hold them."""
    count = math.gcd(source.shape[0] - first_row, ROW_STEP)

    @pl.loop(first_row, source.shape[0], step=count)
    def _(row: Index) -> None:
        store(out.at[pl.ds(row, count)], load(source.at[pl.ds(row, count)]).astype(out.dtype))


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
    is_large = count >= LIBRARY_ROWS and math.prod(layers[0].weight.shape) >= LIBRARY_WEIGHTS
    if is_large and form == "bfloat16":
        return None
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
