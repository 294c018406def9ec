"""Reading only the part of a parameter that this host's devices hold."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from audex_jax.checkpoint.loading.parameters import read_whole
from audex_jax.checkpoint.names import Shape, Source
from audex_jax.checkpoint.tensors import SafeTensors, Tensors
from modeling.quantized import Quantized

Box = tuple[slice, ...]


def read_shards(
    tensors: Tensors,
    source: Source,
    form: Any,
    convert: Callable[[Any], Any],
    sharding_of: Callable[[Shape], NamedSharding],
) -> Any:
    """The parameter on its mesh. `form` has the shapes that `convert` would give the whole."""
    first, *others = jax.tree.leaves(form)
    box = _bounds(sharding_of(first.shape), first.shape)
    if isinstance(form, Quantized):  # codes and scales can be cut alike only along whole rows
        is_alike = all(_bounds(sharding_of(o.shape), o.shape)[0] == box[0] for o in others)
        box = box[:1] if is_alike and others[0].shape[0] == first.shape[0] else ()
    value, box = _read_box(tensors, source, form.shape, box, convert)

    def on_mesh(own: np.ndarray, whole: Any) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            starts = [*(own.start for own in box), *[0] * (len(index) - len(box))]
            spans = zip(_explicit(index, whole.shape), starts, strict=True)
            return np.array(own[tuple(slice(s.start - at, s.stop - at) for s, at in spans)])

        return jax.make_array_from_callback(whole.shape, sharding_of(whole.shape), shard)

    return jax.tree.map(on_mesh, value, form)


def _read_box(
    tensors: Tensors, source: Source, shape: Shape, box: Box, convert: Callable[[Any], Any]
) -> tuple[Any, Box]:
    """A part that holds `box`, and which part it is."""
    if box and not isinstance(source.tensors, str):
        own = replace(source, tensors=source.tensors[box[0]])
        return read_whole(tensors, own, (len(own.names), *shape[1:]), convert), box[:1]
    is_plain = not (source.packing or source.lengths or source.offset or source.layout)
    if not (box and is_plain and isinstance(tensors, SafeTensors)):
        return read_whole(tensors, source, shape, convert), ()
    stored = tensors.mapped(source.names[0])
    if isinstance(source.rows, np.ndarray) and not source.axis and stored.shape[1:] == shape[1:]:
        index: Any = (source.rows[box[0]], *box[1:])
        return convert(stored[index]), box
    return convert(np.array(stored[source.selection].reshape(shape)[box])), box


def _explicit(index: Box, shape: Shape) -> Box:
    return tuple(slice(*own.indices(size)[:2]) for own, size in zip(index, shape, strict=True))


def _bounds(sharding: NamedSharding, shape: Shape) -> Box:
    """The least box that holds all of this host's shards."""
    indices = sharding.addressable_devices_indices_map(shape).values()
    by_axis = zip(*(_explicit(index or (), shape) for index in indices), strict=True)
    return tuple(slice(min(s.start for s in own), max(s.stop for s in own)) for own in by_axis)
