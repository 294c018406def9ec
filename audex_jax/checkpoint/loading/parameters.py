"""Reading one parameter from a checkpoint's tensors, as its `Source` describes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from audex_jax.checkpoint.formats import gptq
from audex_jax.checkpoint.formats.safetensors_file import TYPES
from audex_jax.checkpoint.loading.host_arrays import concatenate_parts
from audex_jax.checkpoint.names import Packing, Shape, Source
from audex_jax.checkpoint.tensors import Tensors
from modeling.quantized import Quantized

ReadTensor = Callable[[str], np.ndarray]  # from a tensor's name
Convert = Callable[[Any], Any]  # from a stored value to the form in which it is held


def read_parameter(read: ReadTensor, source: Source, shape: Shape, convert: Convert) -> Any:
    """Read a whole parameter and convert it. A stack is converted one matrix at a time."""
    if not source.is_stacked:
        return convert(_read_part(read, source, source.names[0], shape))
    matrices = (_read_part(read, source, name, shape[1:]) for name in source.names)
    converted = (convert(matrix[None]) for matrix in matrices)
    return concatenate_parts(converted, length=shape[0])


def stored_form(tensors: Tensors | None, source: Source, shape: Shape) -> Any:
    """The parameter's shapes and types as stored. Without `tensors`, those of a usual release."""

    def tensor_form(name: str, shape: Shape, usual_kind: str) -> Any:
        kind = tensors.kind(name) if tensors else usual_kind
        return jax.ShapeDtypeStruct(shape, TYPES[kind])

    name = source.names[0]
    packing = source.packing
    if not packing:
        return tensor_form(name, shape, usual_kind="BF16")
    if packing.is_gptq:
        return gptq.unpacked_form(shape, group_size=packing.block[1])
    codes_shape, scales_shape = packing.stored_shapes(name, shape).values()
    codes = tensor_form(name + packing.codes, codes_shape, usual_kind=packing.kind)
    usual_scales_kind = "F16" if packing.block[0] == 1 else "F32"
    scales = tensor_form(name + packing.scales, scales_shape[: len(shape)], usual_scales_kind)
    minimums = scales if packing.has_minimums else None
    return Quantized(codes, scales, minimums, packing.block, dtype="bfloat16")


def _read_part(read: ReadTensor, source: Source, name: str, shape: Shape) -> Any:
    """The parameter, or the matrix of a stack, that the tensor `name` holds, in its stored type."""
    value: Any
    if source.packing:
        value = _read_quantized(read, name, source.packing)
    elif source.lengths:
        value = _read_weight_normalised(read, name, *source.lengths)
    else:
        value = read(name)

    if source.rows is not None:
        value = jax.tree.map(lambda array: array[source.selection], value)
    if source.packing:
        return value
    if source.layout:
        split_shape = [size for sizes in source.layout.axes(*shape) for size in sizes]
        value = value.reshape(split_shape).transpose(source.layout.order)
    value = value.reshape(shape)
    if source.offset:
        value = value.astype(np.float32) + np.float32(source.offset)
    return value


def _read_quantized(read: ReadTensor, name: str, packing: Packing) -> Quantized:
    codes: Any = read(name + packing.codes)
    scales: Any = read(name + packing.scales)
    if packing.is_gptq:
        return gptq.unpack(codes, scales, group_size=packing.block[1])
    minimums = None
    if packing.has_minimums:
        scales, minimums = scales[..., 0], scales[..., 1]
    return Quantized(codes, scales, minimums, packing.block, dtype="bfloat16")


def _read_weight_normalised(
    read: ReadTensor, name: str, lengths_name: str, lengths_axis: int
) -> np.ndarray:
    """The directions in the tensor `name`, scaled to their stored lengths."""
    directions = read(name).astype(np.float32)
    lengths = read(lengths_name).astype(np.float32)
    other_axes = tuple(axis for axis in range(directions.ndim) if axis != lengths_axis)
    norms = np.sqrt(np.sum(directions**2, axis=other_axes, keepdims=True))
    return directions * (lengths / norms)
