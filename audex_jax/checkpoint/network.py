"""A module, and where a checkpoint keeps its weights: checking, loading and writing them back."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding
from jaxtyping import PyTree

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams
from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.checkpoint.loading.parameters import read_whole, stored_form
from audex_jax.checkpoint.loading.shards import read_shards
from audex_jax.checkpoint.loading.threads import map_in_threads
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.names import NameTable, Shape
from audex_jax.checkpoint.saving.published_layout import write_parameter
from audex_jax.checkpoint.tensors import FLOATS, SafeTensors, Tensors
from audex_jax.common.errors import CheckpointError, InputError
from audex_jax.common.hosts import spans_hosts
from audex_jax.common.timing import reported
from audex_jax.common.waits import waiting
from modeling.axes import RULES, WHOLE_ON_EACH_DEVICE, factor_axes, path_of, sharding_for
from modeling.weights import Params

OpenTensors = Callable[[], Tensors]
Weights = Tensors | OrbaxParams

log = logging.getLogger(__name__)


def ints(*shape: int) -> Any:
    """An input with which to trace a module."""
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@dataclass(frozen=True)
class Network:
    module: Any
    inputs: tuple[Any, ...]  # shapes, enough to trace the module; nothing is allocated
    names: NameTable
    open_tensors: OpenTensors
    # Patterns of the tensors that belong to another network or are not needed.
    unused: tuple[str, ...] = ()
    units: Mapping[str, int] = field(default_factory=dict)  # see `whole_units`

    @cached_property
    def parameters(self) -> dict[str, nn.Partitioned]:
        """Each parameter's shape and logical axes, by path."""
        declare = partial(self.module.apply, {}, mutable="params")
        _, variables = jax.eval_shape(declare, *self.inputs)
        return flatten_dict(variables["params"], sep="/")

    @property
    def shapes(self) -> dict[str, Shape]:
        return {path: parameter.value.shape for path, parameter in self.parameters.items()}

    def stored_shapes(self) -> dict[str, Shape]:
        """Every tensor that the checkpoint must have."""
        return {
            name: shape
            for path, own in self.shapes.items()
            for name, shape in self.names[path].stored_shapes(own).items()
        }

    def checked_tensors(self) -> Tensors:
        """The checkpoint's tensors, once they are known to be the ones that the config implies."""
        tensors, wanted = self.open_tensors(), self.stored_shapes()
        if isinstance(tensors, SafeTensors):
            tensors.check_room(wanted)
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

    def checked_weights(self, store: OrbaxParams | None) -> Weights:
        """The weights in `store`, or without one the checkpoint's tensors, once they fit."""
        if store is None:
            return self.checked_tensors()
        for path, shape in self.shapes.items():
            if path not in store.forms or store.forms[path].shape != shape:
                raise CheckpointError(f"{store.origin} has no {path} of the shape in its config")
        return store

    def forms(self, storage: WeightForm, weights: Weights | None = None) -> dict[str, Any]:
        """The shapes and types of what `load` would give, by path."""

        def stored(path: str, shape: Shape) -> Any:
            if isinstance(weights, OrbaxParams):
                return weights.forms[path]
            return stored_form(weights, self.names[path], shape)

        return {
            path: storage.form_of(path, stored(path, shape)) for path, shape in self.shapes.items()
        }

    def sharding(self, path: str, shape: Shape, storage: WeightForm) -> NamedSharding:
        """Of a parameter or its scales, or with `/down` or `/up` of its LoRA's factor."""
        assert storage.mesh
        if path in self.parameters:
            axes = self.parameters[path].names
        else:
            path, _, factor = path.rpartition("/")
            axes = factor_axes(self.parameters[path].names, factor)
        if path.startswith(WHOLE_ON_EACH_DEVICE):
            axes = tuple(axis if axis not in RULES else None for axis in axes)
        return sharding_for(storage.mesh, axes, shape, self.units, storage.fsdp)

    def shardings(self, tree: Params, storage: WeightForm) -> PyTree:
        def of_leaf(keys: tuple[Any, ...], leaf: Any) -> NamedSharding | None:
            return self.sharding(path_of(keys), leaf.shape, storage) if storage.mesh else None

        return jax.tree.map_with_path(of_leaf, tree)

    def abstract_params(self, storage: WeightForm, weights: Weights | None = None) -> Params:
        """The tree that `load` would give, with a `jax.ShapeDtypeStruct` for each array."""

        def placed(path: str, leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = self._place_of(path, storage, leaf.shape)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        forms = self.forms(storage, weights)
        leaves = {path: jax.tree.map(partial(placed, path), forms[path]) for path in forms}
        return unflatten_dict(leaves, sep="/")

    def load(self, weights: Weights, storage: WeightForm | None = None) -> Params:
        """Read the parameters a few at a time, straight onto their devices."""
        storage = storage or WeightForm()
        if storage.mesh:
            self._report_replicated(storage.mesh)

        def placed(path: str, value: Any) -> Any:
            return jax.tree.map(partial(self._placed, path, storage), value)

        with waiting(f"Reading the weights of {weights.origin}"), reported("read"):
            if spans_hosts(storage.mesh):  # hosts must place arrays in the same order
                shards = self._own_shards(weights, storage)
                params = {path: placed(path, value) for path, value in shards}
            else:
                params = dict(self._values(weights, storage, placed))
        return unflatten_dict({path: params[path] for path in self.parameters}, sep="/")

    def holds(self, params: Params) -> bool:
        """Whether the checkpoint has these very values."""
        given, stored = (
            flatten_dict(params, sep="/"),
            self._values(self.checked_tensors(), WeightForm()),
        )
        return all(np.array_equal(on_host(given[path]), value) for path, value in stored)

    def adopted(self, params: Any, name: str, storage: WeightForm) -> Params:
        """A user's tree on the model's devices, once it is known to have this network's shapes."""
        given = flatten_dict(params, sep="/") if isinstance(params, Mapping) else {}
        try:
            wanted = self.shapes
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"the config does not describe a model: {error}") from None
        for path, shape in wanted.items():
            if path not in given:
                raise InputError(f"params has no {name}/{path}, which the config calls for")
            if (found := np.shape(given[path])) != shape:
                raise InputError(f"{name}/{path} has shape {list(found)}, expected {list(shape)}")
        devices = set(storage.mesh.devices.flat if storage.mesh else [storage.device])

        def placed(path: str, leaf: Any) -> jax.Array:
            is_traced = isinstance(leaf, jax.core.Tracer)
            if is_traced or (isinstance(leaf, jax.Array) and devices in ({None}, leaf.devices())):
                return leaf
            return self._placed(path, storage, leaf)

        arrays = {path: jax.tree.map(partial(placed, path), given[path]) for path in wanted}
        return unflatten_dict(arrays, sep="/")

    def stored_tensors(self, params: Params) -> dict[str, np.ndarray]:
        """`params` as the float32 tensors of a new checkpoint."""
        tensors = {
            name: np.zeros(shape, np.float32) for name, shape in self.stored_shapes().items()
        }
        for path, leaf in flatten_dict(params, sep="/").items():
            source = self.names[path]
            for name in source.names:
                write_parameter(tensors, source, name, source.part(np.asarray(leaf), name))
        return tensors

    def _values(
        self,
        weights: Weights,
        storage: WeightForm,
        finish: Callable[[str, Any], Any] = lambda path, value: value,
    ) -> Iterator[tuple[str, Any]]:
        """Each path with its value, after `finish` in the thread that has read it."""
        if isinstance(weights, OrbaxParams):
            for path, value in weights.read():
                if path in self.parameters:
                    yield path, finish(path, storage.converted(path, value))
            return

        def read(path: str) -> Any:
            shape, convert = self.parameters[path].value.shape, partial(storage.converted, path)
            return finish(path, read_whole(weights, self.names[path], shape, convert))

        yield from map_in_threads(read, self._float32_sizes())

    def _float32_sizes(self) -> dict[str, int]:
        """The bytes of each parameter as float32, the widest form that it is read into."""
        return {path: 4 * math.prod(shape) for path, shape in self.shapes.items()}

    def _own_shards(self, weights: Weights, storage: WeightForm) -> Iterator[tuple[str, Any]]:
        """As `_values`, but on the mesh, and each host reads only what its devices hold."""
        sharding_of, forms = partial(self.sharding, storage=storage), self.forms(storage, weights)
        if isinstance(weights, OrbaxParams):
            is_as_stored = all(weights.forms[path] == form for path, form in forms.items())
            yield from weights.read(sharding_of) if is_as_stored else self._values(weights, storage)
            return

        def read(path: str) -> Any:
            convert, sharding = partial(storage.converted, path), partial(sharding_of, path)
            return read_shards(weights, self.names[path], forms[path], convert, sharding)

        yield from map_in_threads(read, self._float32_sizes())

    def _place_of(self, path: str, storage: WeightForm, shape: Shape) -> Sharding | None:
        """Where a parameter goes, or None if that is left to JAX."""
        place: Sharding | None = None
        if storage.mesh:
            place = self.sharding(path, shape, storage)
        elif storage.device is not None:
            place = jax.device_put(0, storage.device).sharding
        if storage.is_on_host(path):
            place = place or jax.device_put(0).sharding
            return place.with_memory_kind("pinned_host")
        return place

    def _placed(self, path: str, storage: WeightForm, leaf: Any) -> jax.Array:
        place = self._place_of(path, storage, leaf.shape)
        return jax.device_put(leaf, place, may_alias=True).block_until_ready()

    def _report_replicated(self, mesh: Mesh | AbstractMesh) -> None:
        whole = set()
        for path, shape in self.shapes.items():
            axes = self.parameters[path].names
            splits = zip(axes, sharding_for(mesh, axes, shape, self.units).spec, strict=True)
            whole |= {axis for axis, split in splits if axis in RULES and split is None}
        if whole:
            log.warning(
                "A mesh of model=%d does not divide these axes, so they are replicated: %s",
                mesh.shape["model"],
                ", ".join(sorted(whole)),
            )
