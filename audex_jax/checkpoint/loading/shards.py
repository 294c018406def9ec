"""Reading only the part of a parameter that this host's devices hold."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from audex_jax.checkpoint.loading.parameters import Convert, read_parameter
from audex_jax.checkpoint.names import Shape, Source
from audex_jax.checkpoint.tensors import SafeTensors, Tensors
from modeling.quantized import Quantized

# A slice of each leading axis. The remaining axes are whole, so `()` is the whole array.
Box = tuple[slice, ...]


def read_shards(
    tensors: Tensors,
    source: Source,
    form: Any,
    convert: Convert,
    sharding_of: Callable[[Shape], NamedSharding],
) -> Any:
    """Read a parameter onto its mesh. `form` has the shapes that `convert` would give the whole."""
    needed_box = _needed_box(form, sharding_of)
    value, box = _read_box(tensors, source, form.shape, needed_box, convert)

    def to_mesh(local: np.ndarray, whole: Any) -> jax.Array:
        def cut_shard(index: Any) -> np.ndarray:
            within_local = _relative_to(box, _with_bounds(index, whole.shape))
            return np.array(local[within_local])

        return jax.make_array_from_callback(whole.shape, sharding_of(whole.shape), cut_shard)

    return jax.tree.map(to_mesh, value, form)


def _needed_box(form: Any, sharding_of: Callable[[Shape], NamedSharding]) -> Box:
    """The part of a parameter that this host has to read."""
    arrays = jax.tree.leaves(form)
    boxes = [_local_box(sharding_of(array.shape), array.shape) for array in arrays]
    if not isinstance(form, Quantized):
        return boxes[0]
    # Codes and scales can be cut alike only along whole rows.
    rows = boxes[0][0]
    is_cut_alike = all(box[0] == rows for box in boxes)
    has_scales_for_each_row = form.scales.shape[0] == form.codes.shape[0]
    return (rows,) if is_cut_alike and has_scales_for_each_row else ()


def _read_box(
    tensors: Tensors, source: Source, shape: Shape, box: Box, convert: Convert
) -> tuple[Any, Box]:
    """Read at least `box`. Returns the value, and the box that it covers."""
    if box and source.is_stacked:
        names = source.names[box[0]]
        local_source = replace(source, tensors=names)
        local_shape = (len(names), *shape[1:])
        return read_parameter(tensors.read, local_source, local_shape, convert), box[:1]

    is_transformed = source.packing or source.lengths or source.offset or source.layout
    if not box or is_transformed or not isinstance(tensors, SafeTensors):
        return read_parameter(tensors.read, source, shape, convert), ()

    stored = tensors.memory_map(source.names[0])
    if isinstance(source.rows, np.ndarray) and source.axis == 0 and stored.shape[1:] == shape[1:]:
        # Selecting all the rows first would read them all.
        index: Any = (source.rows[box[0]], *box[1:])
        return convert(stored[index]), box
    parameter = stored[source.selection].reshape(shape)
    return convert(np.array(parameter[box])), box


def _local_box(sharding: NamedSharding, shape: Shape) -> Box:
    """The smallest box that holds all of this host's shards."""
    indices = sharding.addressable_devices_indices_map(shape).values()
    shards = [_with_bounds(index or (), shape) for index in indices]
    box = []
    for axis in range(len(shape)):
        start = min(shard[axis].start for shard in shards)
        stop = max(shard[axis].stop for shard in shards)
        box.append(slice(start, stop))
    return tuple(box)


def _with_bounds(index: Box, shape: Shape) -> Box:
    """`index`, with a number in place of each open start and stop."""
    box = []
    for span, size in zip(index, shape, strict=True):
        start, stop, _ = span.indices(size)
        box.append(slice(start, stop))
    return tuple(box)


def _relative_to(box: Box, index: Box) -> Box:
    """An `index` of the whole array, as an index of its part `box`."""
    shifted = list(index)
    for axis, span in enumerate(box):
        shifted[axis] = slice(index[axis].start - span.start, index[axis].stop - span.start)
    return tuple(shifted)
