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
from modeling.ops.gpu.launching import Index, Ref, array_of, launch, pad_to, round_up
from modeling.ops.gpu.matmul import TileTransform, activated, barriers_for, multiply, through_shared
from modeling.ops.gpu.operands import (
    COLUMN_STEP,
    MMA_ROWS,
    ROW_STEP,
    common_format,
    format_of,
    pad_weight,
    to_unpacking_order,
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

FEW_ROWS = 8
MANY_ROWS = 512
TALL_TILES = (128, 192, 256)
MAX_OUTPUTS = 2**15  # beside the reading of a vocabulary's head, fusing saves nothing
# So many rows and weights are bound by arithmetic. cuBLAS's blocks share their loads; ours do not.
LIBRARY_ROWS = 256
LIBRARY_WEIGHTS = 2**23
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

    @property
    def norms_x(self) -> bool:
        """Whether the launch measures and norms its input itself."""
        return self.norm is not None and self.squares is None


def _run_fused(
    x: Float[Array, "*rows I"],
    layers: Sequence[Linear],
    extras: Extras,
    activation: Activation | None = None,
    dtype: Any = jnp.float32,
) -> list[Float[Array, "*rows _"]]:
    """Apply `layers` to `x`. There is an output for each or, with an `activation`, one for all.

    With `extras.next_gain`, the two further outputs for the next launch follow.
    """
    *lead, width = x.shape
    sizes = [layer.weight.shape[0] for layer in layers]
    if activation:
        sizes = sizes[:1]
    layers = [_pad_layer(layer) for layer in layers]
    x = x.reshape(-1, width)
    weight = cast(Stored, layers[0].weight)
    padded_outputs, padded_width = weight.shape
    form = format_of(weight)
    rows = _tile_rows(len(x), form)
    is_large_tile = rows * width > MAX_NORMED_VALUES

    norm = extras.norm
    if norm and extras.norms_x:
        if is_large_tile or len(x) >= MANY_ROWS or form == "int4":  # XLA norms these beforehand
            x = normed(x, norm).astype(weight.dtype)
            extras = extras._replace(norm=None)
        else:
            extras = extras._replace(norm=norm.replace(gain=pad_to(norm.gain, padded_width)))
    if extras.residual is not None:
        residual = extras.residual.reshape(len(x), -1)
        extras = extras._replace(residual=pad_to(residual, padded_outputs))
    x = to_unpacking_order(pad_to(x, padded_width), weight)
    if rows > MMA_ROWS or is_large_tile:
        x = x.astype(weight.dtype)

    # The layers of a group make one output together.
    groups = [layers] if activation else [[layer] for layer in layers]
    tiling = _choose_tiling(x, groups, extras, rows, activation)
    if tiling.splits > 1:
        results = [_sum_over_splits(x, layers[0], extras.residual, tiling).astype(dtype)]
    else:
        results = _launch(x, groups, extras, tiling, width, activation, dtype)
    outputs = [y[:, :size].reshape(*lead, size) for y, size in zip(results, sizes, strict=False)]
    return outputs + results[len(sizes) :]


def _choose_tiling(
    x: Float[Array, "R I"],
    groups: Sequence[Sequence[Linear]],
    extras: Extras,
    rows: int,
    activation: Activation | None,
) -> Tiling:
    """Choose among tiles of `rows`, and taller ones where those are possible."""
    weights = [cast(Stored, layer.weight) for group in groups for layer in group]
    is_bfloat16 = x.dtype == weights[0].dtype == "bfloat16"
    stages_x = not is_bfloat16 or len(x) % ROW_STEP != 0 or extras.norms_x
    # The two launches that divide a norm must have the same tiles of rows.
    is_plain = extras.norm is None and extras.next_gain is None
    heights = [rows]
    if is_plain and not stages_x:
        heights += [height for height in TALL_TILES if rows < height <= len(x)]
    has_bias = any(layer.bias is not None for group in groups for layer in group)
    if is_plain and extras.residual is None and not has_bias and not activation:
        max_sums = MAX_BARE_SUMS
    elif extras.next_gain is not None and isinstance(weights[0], Quantized):
        max_sums = MAX_SUMS // 2  # with three outputs and the scales' addresses, more would spill
    else:
        max_sums = MAX_SUMS
    gain_bytes = 4 * (round_up(x.shape[1], 256) + MMA_ROWS) if extras.norms_x else 0
    work = Product(
        x_dtype=x.dtype,
        stages_x=stages_x,
        weights=weights,
        count=len(groups[0]),
        row_tiles={height: pl.cdiv(len(x), height) for height in heights},
        may_split=is_plain and len(weights) == 1 and not activation,
        max_sums=max_sums,
        other_bytes=gain_bytes,
    )
    return best_tiling(work)


def _sum_over_splits(
    x: Float[Array, "R I"], layer: Linear, residual: Float[Array, "R O"] | None, tiling: Tiling
) -> Float[Array, "R O"]:
    """Compute the layer as a sum over parts of the columns, which XLA adds up in one launch."""
    groups = [[Linear(layer.weight)]]
    (parts,) = _launch(x, groups, Extras(), tiling, x.shape[1], activation=None, dtype=jnp.float32)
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
    """Launch the kernel, in which a block makes one tile of one group's output.

    `width` leaves out the padding of `x`.
    """
    rows = min(tiling.x.rows, len(x))
    row_tiles = pl.cdiv(len(x), rows)
    lead = (tiling.splits, len(x)) if tiling.splits > 1 else (len(x),)
    outputs = [array_of(*lead, group[0].weight.shape[0], dtype=dtype) for group in groups]
    # The groups' tiles lie end to end along the grid's axis `outputs`.
    tile_counts = [output.shape[-1] // tiling.weight.rows for output in outputs]
    starts = list(accumulate(tile_counts, initial=0))
    if extras.next_gain is not None:
        outputs.append(array_of(*outputs[0].shape, dtype=jnp.bfloat16))
        outputs.append(array_of(row_tiles, tile_counts[0], rows))
    scratch: dict[str, Any] = {"barriers": barriers_for(tiling)}
    if extras.norms_x:
        scratch["scales"] = plgpu.SMEM((tiling.x.rows,), jnp.float32)
        scratch["gain"] = plgpu.SMEM((tiling.steps * tiling.x.columns,), jnp.float32)

    def body(x: Ref, groups: Any, extras: Any, *outputs: Ref, **scratch: Any) -> None:
        block = _LinearBlock(x, extras, tiling, width, activation, scratch)
        next_norm_outputs = outputs[len(groups) :]
        for group, output, start, end in zip(groups, outputs, starts, starts[1:], strict=False):
            is_in_group = (block.output_tile >= start) & (block.output_tile < end)
            pl.when(is_in_group)(partial(block.run, group, start, output, next_norm_outputs))

    grid = {"split": tiling.splits, "outputs": starts[-1], "rows": row_tiles}
    run = launch(body, "linear", grid, outputs, scratch)
    return list(run(x, groups, extras))


class _LinearBlock:
    """One block's work: the product for a tile of rows and outputs, and what follows it."""

    def __init__(
        self,
        x: Ref,
        extras: Any,
        tiling: Tiling,
        width: int,
        activation: Activation | None,
        scratch: dict[str, Any],
    ) -> None:
        self._extras = extras
        self._tiling = tiling
        self._width = width
        self._activation = activation
        self._scratch = scratch

        all_rows = x.shape[0]
        self._height = min(tiling.x.rows, all_rows)
        self._row_tiles = pl.cdiv(all_rows, self._height)
        # The last tile may start inside the one before it, and leaves it the shared rows.
        self._overlap = self._row_tiles * self._height - all_rows

        self._split = jax.lax.axis_index("split")
        self.output_tile = jax.lax.axis_index("outputs")
        self._row_tile = jax.lax.axis_index("rows")
        first_row = jnp.minimum(self._row_tile * self._height, all_rows - self._height)
        if not tiling.x.staged_from:
            first_row = pl.multiple_of(first_row, ROW_STEP)
        self._rows = pl.ds(first_row, self._height)
        self._x = x.at[self._rows]

    def run(
        self, group: Sequence[Linear], first_tile: int, out: Ref, next_norm_outputs: Sequence[Ref]
    ) -> None:
        """Compute and write this block's tile of a group whose tiles start at `first_tile`."""
        extras = self._extras
        size = self._tiling.weight.rows
        first_output = pl.multiple_of((self.output_tile - first_tile) * size, ROW_STEP)
        columns = pl.ds(first_output, size)
        sums, layout = self._multiply(group, first_output)

        def by_column(vector: Ref) -> Float[Array, "rows size"]:
            return each_column(load(vector.at[columns], layout.reduce(0)), self._height, layout)

        if extras.squares is not None:
            scales = each_row(self._scales_from_squares(layout), size, layout)
            sums = [y * scales for y in sums]
        for index, layer in enumerate(group):
            if layer.bias is not None:
                sums[index] += by_column(layer.bias)
        y = activated(sums, self._activation)
        if extras.residual is not None:
            y += load(extras.residual.at[self._rows, columns], layout)

        if self._tiling.splits > 1:
            out = out.at[self._split]
        self._write(out.at[self._rows, columns], y)
        if extras.next_gain is not None:
            scaled_out, squares_out = next_norm_outputs
            self._write(scaled_out.at[self._rows, columns], y * by_column(extras.next_gain))
            store(squares_out.at[self._row_tile, self.output_tile], jnp.sum(y * y, axis=1))

    def _multiply(self, group: Sequence[Linear], first_output: Index) -> tuple[list[Array], Layout]:
        """The tile's product with each of the group's weights, and the layout of those."""
        tiling = self._tiling
        prepare = None
        if self._extras.norms_x:
            prepare = partial(
                _norming, self._x, self._extras.norm, self._width, tiling, self._scratch
            )
        sums = multiply(
            tiling,
            self._x,
            [layer.weight for layer in group],
            first_output,
            self._scratch["barriers"],
            first_step=self._split * tiling.steps if tiling.splits > 1 else 0,
            prepare=prepare,
        )
        if self._height >= MMA_ROWS:
            return sums, plgpu.Layout.WGMMA
        # A few threads hold the rows that count, so spread those over all threads again.
        layout = layout_of(self._height, tiling.weight.rows, 4)

        def reload(copy: Ref) -> Array:
            return load(copy.at[: self._height], layout)

        return [through_shared(y, reload) for y in sums], layout

    def _scales_from_squares(self, layout: Layout) -> Float[Array, " rows"]:
        """Each row's factor in the norm, from the sums of squares that the previous launch left."""
        squares = self._extras.squares
        tiles = (squares.at[self._row_tile, index] for index in range(squares.shape[1]))
        total = sum(load(tile, layout.reduce(1)) for tile in tiles)
        return jax.lax.rsqrt(total / self._width + self._extras.norm.eps)

    def _write(self, out: Ref, y: Float[Array, "rows size"]) -> None:
        """Store the tile, without the rows that the tile before it has."""
        if not self._overlap:
            store(out, y.astype(out.dtype))
            return

        @pl.when(self._row_tile < self._row_tiles - 1)
        def _() -> None:
            store(out, y.astype(out.dtype))

        @pl.when(self._row_tile == self._row_tiles - 1)
        def _() -> None:
            through_shared(y, partial(_copy_last_rows, self._overlap, out))


def _copy_last_rows(first_row: int, out: Ref, source: Ref) -> None:
    """Copy the rows from `first_row` on, a few at a time so that the registers hold them."""
    count = math.gcd(source.shape[0] - first_row, ROW_STEP)

    @pl.loop(first_row, source.shape[0], step=count)
    def _(row: Index) -> None:
        store(out.at[pl.ds(row, count)], load(source.at[pl.ds(row, count)]).astype(out.dtype))


def _tile_rows(count: int, form: str | None) -> int:
    """The height of the tiles into which `count` rows are divided."""
    if count >= MANY_ROWS and count % ROW_STEP == 0 and form != "float32":
        return 2 * MMA_ROWS
    tiles = pl.cdiv(count, MMA_ROWS)
    return min(round_up(pl.cdiv(count, tiles), ROW_STEP), count)


def _pad_layer(layer: Linear) -> Linear:
    """Pad a layer to whole tiles."""
    outputs = round_up(layer.weight.shape[0], ROW_STEP)
    width = round_up(layer.weight.shape[1], COLUMN_STEP)
    bias = None if layer.bias is None else pad_to(layer.bias, outputs)
    return Linear(pad_weight(layer.weight, outputs, width), bias)


def _norming(
    x: Ref, norm: Any, width: int, tiling: Tiling, scratch: dict[str, Any]
) -> TileTransform:
    """Measure the rows of `x`, and return the function that norms a tile of them."""
    rows, size = x.shape
    columns = tiling.x.columns
    span = _measuring_span(rows, size)
    layout = layout_of(rows, span, 4)

    def add_squares(index: Index, total: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return total + jnp.square(load(x.at[:, pl.ds(index * span, span)], layout)).sum(axis=1)

    gain = load(norm.gain)
    zeros = filled((rows,), 0.0, layout.reduce(1))
    squares = jax.lax.fori_loop(0, size // span, add_squares, zeros)
    store(scratch["scales"].at[:rows], jax.lax.rsqrt(squares / width + norm.eps))
    store(scratch["gain"].at[:size], gain)
    excess = scratch["gain"].shape[0] - size
    if excess:
        store(scratch["gain"].at[size:], filled((excess,), 0.0, vector_layout(excess)))

    def norm_tile(values: Array, step: Index, layout: Layout) -> Array:
        scales = load(scratch["scales"], layout.reduce(1))
        gain = load(scratch["gain"].at[pl.ds(step * columns, columns)], layout.reduce(0))
        return values * each_row(scales, columns, layout) * each_column(gain, len(values), layout)

    return norm_tile


def _measuring_span(rows: int, size: int) -> int:
    """How many of the `size` columns to load at a time, to sum the squares of `rows`."""
    for span in range(size, 0, -COLUMN_STEP):
        if size % span == 0 and round_up(rows, WARPS) * span <= MAX_MEASURED_VALUES:
            return span
    return COLUMN_STEP


def _project(x: Array, layers: Sequence[Linear], norm: Norm | None = None) -> list[Array]:
    return _run_fused(x, layers, Extras(norm))


def _linear(x: Array, layer: Linear, residual: Array | None = None) -> Array:
    return _run_fused(x, [layer], Extras(residual=residual))[0]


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
    """The kernel of `mlp`, in two launches. With `squares`, `x` already has the norm's gain."""
    dtype = cast(Stored, down.weight).dtype
    (hidden,) = _run_fused(x, inner, Extras(norm, squares=squares), activation, dtype)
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
    """The kernel of `linear_then_mlp`, whose norm is divided between the first two launches."""
    y, scaled, squares = _run_fused(x, [layer], Extras(residual=residual, next_gain=norm.gain))
    return _mlp(scaled.reshape(y.shape), inner, down, norm, y, squares, activation=activation)


def _variant(x: Float[Array, "*rows I"], layers: Sequence[Linear]) -> str | None:
    """The name of the kernel for this product, by the weights' format and the number of rows."""
    form = common_format([layer.weight for layer in layers], ROW_STEP)
    is_head = form in ("bfloat16", "float32") and layers[0].weight.shape[0] > MAX_OUTPUTS
    if form is None or is_head or not x.size:
        return None
    count = x.size // x.shape[-1]
    is_large = count >= LIBRARY_ROWS and math.prod(layers[0].weight.shape) >= LIBRARY_WEIGHTS
    if is_large and form == "bfloat16":
        return None
    if count <= FEW_ROWS:
        return f"linear/{form}/few_rows"
    if count < MANY_ROWS:
        return f"linear/{form}/some_rows"
    return f"linear/{form}/many_rows"


def _divided_norm_variant(
    x: Array,
    layer: Linear,
    residual: Array,
    inner: Sequence[Linear],
    down: Linear,
    *_: Any,
    **__: Any,
) -> str | None:
    """The variant of `linear_then_mlp`. With fewer rows, the launch that multiplies also norms."""
    variant = _variant(x, [layer, *inner, down])
    is_supported = variant in ("linear/bfloat16/many_rows", "linear/int8/many_rows")
    needs_padding = layer.weight.shape[0] % COLUMN_STEP != 0
    return variant if is_supported and not needs_padding else None


project = Kernel(_project, lambda x, layers, *_: _variant(x, layers))
linear = Kernel(_linear, lambda x, layer, *_: _variant(x, [layer]))
mlp = Kernel(_mlp, lambda x, inner, down, *_, **__: _variant(x, [*inner, down]))
linear_then_mlp = Kernel(_linear_then_mlp, _divided_norm_variant)
