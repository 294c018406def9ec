"""From a checkpoint's tensors to one parameter, as its `Source` describes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from audex_jax.checkpoint.formats import gptq
from audex_jax.checkpoint.loading.host_arrays import joined
from audex_jax.checkpoint.names import Shape, Source
from audex_jax.checkpoint.tensors import TYPES, Tensors
from modeling.quantized import Quantized


def read_whole(
    tensors: Tensors, source: Source, shape: Shape, convert: Callable[[Any], Any]
) -> Any:
    """A stack is converted one matrix at a time."""
    if isinstance(source.tensors, str):
        return convert(read_parameter(tensors, source, source.tensors, shape))
    matrices = (read_parameter(tensors, source, name, shape[1:]) for name in source.tensors)
    return joined((convert(matrix[None]) for matrix in matrices), shape[0])


def read_parameter(tensors: Tensors, source: Source, name: str, shape: Shape) -> Any:
    """The parameter, or the matrix of a stack, that the tensor `name` holds, in its stored type."""
    value = _read(tensors, source, name)
    if source.rows is not None:
        value = jax.tree.map(lambda a: a[source.selection], value)
    if source.packing:
        return value
    if source.layout:
        value = value.reshape(sum(source.layout.axes(*shape), ())).transpose(source.layout.order)
    value = value.reshape(shape)
    return value.astype(np.float32) + np.float32(source.offset) if source.offset else value


def stored_form(tensors: Tensors | None, source: Source, shape: Shape) -> Any:
    """The parameter's shapes and types as stored. Without `tensors`, those of a usual release."""

    def form(name: str, shape: Shape, usual: str) -> Any:
        return jax.ShapeDtypeStruct(shape, TYPES[tensors.kind(name) if tensors else usual])

    name = source.names[0]
    if not (packing := source.packing):
        return form(name, shape, "BF16")
    if packing.is_gptq:
        return gptq.form(shape, packing.block[1])
    codes_shape, grid_shape = packing.stored_shapes(name, shape).values()
    codes = form(name + packing.codes, codes_shape, packing.kind)
    usual_grid = "F16" if packing.block[0] == 1 else "F32"
    grid = form(name + packing.scales, grid_shape[: len(shape)], usual_grid)
    return Quantized(codes, grid, grid if packing.kind == "U8" else None, packing.block, "bfloat16")


def _read(tensors: Tensors, source: Source, name: str) -> Any:
    if packing := source.packing:
        codes: Any = tensors.read(name + packing.codes)
        scales = tensors.read(name + packing.scales)
        if packing.is_gptq:
            return gptq.unpack(codes, scales, packing.block[1])
        grids: Any = (scales[..., 0], scales[..., 1]) if packing.kind == "U8" else (scales, None)
        return Quantized(codes, grids[0], grids[1], packing.block, "bfloat16")
    value = tensors.read(name)
    if source.lengths:
        value, (lengths, axis) = value.astype(np.float32), source.lengths
        value = value * (tensors.read(lengths).astype(np.float32) / _lengths(value, axis))
    return value


def _lengths(directions: np.ndarray, kept: int) -> np.ndarray:
    axes = tuple(axis for axis in range(directions.ndim) if axis != kept)
    return np.sqrt(np.sum(directions**2, axis=axes, keepdims=True))
