"""A module, and where a checkpoint keeps its weights: checking, loading and writing them back."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from audex_jax.checkpoint.names import NameTable, Shape, Source
from audex_jax.checkpoint.tensors import FLOATS, Tensors
from audex_jax.errors import CheckpointError, InputError
from modeling.quantized import Quantized
from modeling.sharding import sharding_for
from modeling.weights import MATRIX, Axes, Params

OpenTensors = Callable[[], Tensors]

log = logging.getLogger(__name__)


def example(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


@dataclass(frozen=True)
class Network:
    module: Any
    inputs: tuple[Any, ...]  # shapes, enough to trace the module; nothing is allocated
    names: NameTable
    open_tensors: OpenTensors
    # Patterns of the tensors that belong to another network or are not needed.
    unused: tuple[str, ...] = ()
    # Codecs and encoders are small and sensitive, so they stay float32 and unsharded.
    is_precise: bool = True
    units: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> dict[str, nn.Partitioned]:
        """Each parameter's shape and logical axes, by path."""
        variables = jax.eval_shape(lambda *x: self.module.init(jax.random.key(0), *x), *self.inputs)
        return flatten_dict(variables["params"], sep="/")

    def stored_shapes(self) -> dict[str, Shape]:
        """Every tensor that the checkpoint must have."""
        return {
            name: shape
            for path, parameter in self.parameters.items()
            for name, shape in self.names[path].stored_shapes(parameter.value.shape).items()
        }

    def checked_tensors(self) -> Tensors:
        """The checkpoint's tensors, once they are known to be the ones that the config implies."""
        tensors, wanted = self.open_tensors(), self.stored_shapes()
        present = set(tensors.names)
        faults = [f"tensor {name} is missing" for name in wanted if name not in present]
        packings = ((self.names[path], self.names[path].packing) for path in self.parameters)
        kinds = {name + p.codes: (p.kind,) for source, p in packings if p for name in source.names}
        for name in filter(present.__contains__, wanted):
            if (kind := tensors.kind(name)) not in (allowed := kinds.get(name, FLOATS)):
                faults.append(f"tensor {name} is {kind}, expected {' or '.join(allowed)}")
            elif (found := tensors.shape(name)) != wanted[name]:
                faults.append(
                    f"tensor {name} has shape {list(found)}, expected {list(wanted[name])}"
                )
        for name in sorted(present - set(wanted)):
            if any(fnmatchcase(name, pattern) for pattern in self.unused):
                continue
            if name.endswith((".weight", ".bias")):
                faults.append(f"tensor {name} has no place in the model that the config describes")
            else:  # torch also saves buffers, such as rotary tables, which we compute
                log.debug("Ignoring %s", name)
        if faults:
            more = f" (and {len(faults) - 1} more faults)" if len(faults) > 1 else ""
            raise CheckpointError(f"{tensors.origin}: {faults[0]}{more}")
        return tensors

    def load(self, tensors: Tensors, dtype: str = "float32", mesh: Mesh | None = None) -> Params:
        """Read the parameters one at a time, straight onto their devices."""
        params = {}
        for path, parameter in self.parameters.items():
            is_matrix = not self.is_precise and path.endswith(MATRIX)
            value = _assemble(
                tensors, self.names[path], parameter.value.shape, dtype if is_matrix else "float32"
            )
            place = partial(
                self._placed, axes=() if self.is_precise else parameter.names, mesh=mesh
            )
            params[path] = jax.tree.map(place, value)
        return unflatten_dict(params, sep="/")

    def adopted(self, params: Any, name: str) -> Params:
        """A user's tree as device arrays, once it is known to have this network's shapes."""
        given = flatten_dict(params, sep="/") if isinstance(params, Mapping) else {}
        try:
            wanted = {path: parameter.value.shape for path, parameter in self.parameters.items()}
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"the config does not describe a model: {error}") from None
        for path, shape in wanted.items():
            if path not in given:
                raise InputError(f"params has no {name}/{path}, which the config calls for")
            if (found := np.shape(given[path])) != shape:
                raise InputError(f"{name}/{path} has shape {list(found)}, expected {list(shape)}")
        return unflatten_dict(
            {path: jax.tree.map(jnp.asarray, given[path]) for path in wanted}, sep="/"
        )

    def stored_tensors(self, params: Params) -> dict[str, np.ndarray]:
        """`params` in the checkpoint's own layout, if that only stacks, selects and reshapes."""
        shapes = self.stored_shapes()
        tensors: dict[str, np.ndarray] = {}
        for path, leaf in flatten_dict(params, sep="/").items():
            source, value = self.names[path], np.asarray(leaf)
            assert not (
                source.packing or source.layout or source.lengths or source.offset or source.axis
            )
            if not isinstance(source.tensors, str):
                tensors |= dict(zip(source.tensors, value, strict=True))
                continue
            shape = shapes[source.tensors]
            stored = tensors.setdefault(source.tensors, np.zeros(shape, value.dtype))
            stored[slice(None) if source.rows is None else source.rows] = value.reshape(
                -1, *shape[1:]
            )
        return tensors

    def _placed(self, leaf: np.ndarray, axes: Axes, mesh: Mesh | None) -> jax.Array:
        sharding = mesh and sharding_for(mesh, axes, leaf.shape, self.units)
        return jax.device_put(leaf, sharding).block_until_ready()


def _assemble(tensors: Tensors, source: Source, shape: Shape, dtype: str) -> Any:
    """A parameter on the host: an array of `dtype`, or a `Quantized` that expands to it."""
    parts = [_read(tensors, name, source, dtype) for name in source.names]
    value = (
        parts[0]
        if isinstance(source.tensors, str)
        else jax.tree.map(lambda *a: np.stack(a), *parts)
    )
    if source.rows is not None:
        value = jax.tree.map(lambda a: a[(slice(None),) * source.axis + (source.rows,)], value)
    if source.packing:
        return value
    if source.layout:
        value = value.reshape(sum(source.layout.axes(*shape), ())).transpose(source.layout.order)
    is_bfloat16 = dtype == "bfloat16" or (dtype == "auto" and value.dtype == jnp.bfloat16)
    value = value.reshape(shape).astype(jnp.bfloat16 if is_bfloat16 else np.float32, copy=False)
    return value + np.float32(source.offset) if source.offset else value


def _read(tensors: Tensors, name: str, source: Source, dtype: str) -> Any:
    if packing := source.packing:
        codes, scales = tensors.read(name + packing.codes), tensors.read(name + packing.scales)
        grids: Any = (scales[..., 0], scales[..., 1]) if packing.kind == "U8" else (scales, None)
        expands_to = "bfloat16" if dtype == "auto" else dtype
        return Quantized(cast(Any, codes), grids[0], grids[1], packing.block, expands_to)
    value = tensors.read(name)
    if source.lengths:
        value, (lengths, axis) = value.astype(np.float32), source.lengths
        value = value * (tensors.read(lengths).astype(np.float32) / _lengths(value, axis))
    return value


def _lengths(directions: np.ndarray, kept: int) -> np.ndarray:
    axes = tuple(axis for axis in range(directions.ndim) if axis != kept)
    return np.sqrt(np.sum(directions**2, axis=axes, keepdims=True))
