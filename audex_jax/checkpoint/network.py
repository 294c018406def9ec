"""A module, and where a checkpoint keeps its weights: checking, loading and writing them back."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from audex_jax.checkpoint.names import NameTable, Shape, Source
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.errors import CheckpointError, InputError
from modeling.sharding import sharding_for
from modeling.weights import MATRIX, Params

OpenTensors = Callable[[], Tensors]

log = logging.getLogger(__name__)


def example(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


@dataclass(frozen=True)
class Network:
    module: Any
    inputs: tuple[jax.ShapeDtypeStruct, ...]  # enough to trace the module; nothing is allocated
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
        for name, shape in wanted.items():
            if name in present and (found := tensors.shape(name)) != shape:
                faults.append(f"tensor {name} has shape {list(found)}, expected {list(shape)}")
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
            value = _assemble(tensors, self.names[path]).reshape(parameter.value.shape)
            is_matrix = not self.is_precise and path.endswith(MATRIX)
            is_bfloat16 = dtype == "bfloat16" or (dtype == "auto" and value.dtype == jnp.bfloat16)
            value = value.astype(
                jnp.bfloat16 if is_matrix and is_bfloat16 else np.float32, copy=False
            )
            axes = () if self.is_precise else parameter.names
            sharding = mesh and sharding_for(mesh, axes, value.shape, self.units)
            params[path] = jax.device_put(value, sharding).block_until_ready()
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
        return unflatten_dict({path: jnp.asarray(given[path]) for path in wanted}, sep="/")

    def stored_tensors(self, params: Params) -> dict[str, np.ndarray]:
        """`params` in the checkpoint's own layout."""
        shapes, tensors = self.stored_shapes(), {}
        for path, leaf in flatten_dict(params, sep="/").items():
            source, value = self.names[path], np.asarray(leaf)
            if not isinstance(source.tensors, str):
                tensors |= dict(zip(source.tensors, value, strict=True))
                continue
            shape = shapes[source.tensors]
            stored = tensors.setdefault(source.tensors, np.zeros(shape, value.dtype))
            stored[slice(None) if source.rows is None else source.rows] = value.reshape(
                -1, *shape[1:]
            )
            if source.lengths:
                tensors[source.lengths[0]] = _lengths(stored, source.lengths[1])
        return tensors


def _assemble(tensors: Tensors, source: Source) -> np.ndarray:
    if not isinstance(source.tensors, str):
        return np.stack([tensors.read(name) for name in source.tensors])
    value = tensors.read(source.tensors)
    if source.lengths:
        name, axis = source.lengths
        value = value.astype(np.float32)
        value = value * (tensors.read(name).astype(np.float32) / _lengths(value, axis))
    return value if source.rows is None else value[source.rows]


def _lengths(directions: np.ndarray, kept: int) -> np.ndarray:
    axes = tuple(axis for axis in range(directions.ndim) if axis != kept)
    return np.sqrt(np.sum(directions**2, axis=axes, keepdims=True))
