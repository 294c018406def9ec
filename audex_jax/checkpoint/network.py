"""A Flax module, together with where a checkpoint stores its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams
from audex_jax.checkpoint.loading import validation
from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.checkpoint.loading.placement import ParameterPlacer
from audex_jax.checkpoint.loading.reader import WeightReader, Weights, loaded_forms
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.names import NameTable, Shape
from audex_jax.checkpoint.saving.published_layout import write_parameter
from audex_jax.checkpoint.tensors import SafeTensors, Tensors
from audex_jax.common.errors import InputError
from audex_jax.common.hosts import spans_hosts
from audex_jax.common.timing import reported
from audex_jax.common.waits import waiting
from modeling.axes import path_of
from modeling.weights import Params

OpenTensors = Callable[[], Tensors]


def ints(*shape: int) -> Any:
    """An int32 input with which to trace a module."""
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def floats(*shape: int) -> Any:
    """A float32 input with which to trace a module."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@dataclass(frozen=True)
class Network:
    """A module and its name table, from which its weights are validated, loaded and written."""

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

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Each parameter's shape, by path."""
        return {path: parameter.value.shape for path, parameter in self.parameters.items()}

    def stored_shapes(self) -> dict[str, Shape]:
        """The shape of each tensor that the checkpoint must have, by name."""
        stored: dict[str, Shape] = {}
        for path, shape in self.shapes.items():
            stored |= self.names[path].stored_shapes(shape)
        return stored

    def checked_tensors(self) -> Tensors:
        """Open the checkpoint's tensors, and raise unless they are those the config implies."""
        tensors = self.open_tensors()
        expected_shapes = self.stored_shapes()
        if isinstance(tensors, SafeTensors):
            tensors.check_room(expected_shapes)
        sources = [self.names[path] for path in self.parameters]
        validation.validate_tensors(tensors, expected_shapes, sources, self.unused)
        return tensors

    def checked_weights(self, saved: OrbaxParams | None) -> Weights:
        """Validate and return `saved`, or without it the checkpoint's tensors."""
        if saved is None:
            return self.checked_tensors()
        validation.validate_saved_params(saved, self.shapes)
        return saved

    def forms(self, weight_form: WeightForm, weights: Weights | None = None) -> dict[str, Any]:
        """The shapes and types of what `load` would give, by path."""
        return loaded_forms(weights, self.names, self.shapes, weight_form)

    def sharding(self, path: str, shape: Shape, weight_form: WeightForm) -> NamedSharding:
        """How an array of the parameter at `path` is divided over the mesh."""
        return self._placer(weight_form).sharding(path, shape)

    def shardings(self, tree: Params, weight_form: WeightForm) -> PyTree:
        """The sharding of each leaf of parameters or of a LoRA. Without a mesh each is None."""

        def sharding_of(keys: tuple[Any, ...], leaf: Any) -> NamedSharding | None:
            if not weight_form.mesh:
                return None
            return self.sharding(path_of(keys), leaf.shape, weight_form)

        return jax.tree.map_with_path(sharding_of, tree)

    def abstract_params(self, weight_form: WeightForm, weights: Weights | None = None) -> Params:
        """The tree that `load` would give, with a `jax.ShapeDtypeStruct` for each array."""
        placer = self._placer(weight_form)
        forms = self.forms(weight_form, weights)
        flat = {path: placer.put_abstract(path, form) for path, form in forms.items()}
        return unflatten_dict(flat, sep="/")

    def load(self, weights: Weights, weight_form: WeightForm | None = None) -> Params:
        """Read the parameters a few at a time, straight onto their devices."""
        weight_form = weight_form or WeightForm()
        placer = self._placer(weight_form)
        placer.warn_of_replicated_axes()
        reader = WeightReader(weights, self.names, self.shapes, weight_form)
        with waiting(f"Reading the weights of {weights.origin}"), reported("read"):
            if spans_hosts(weight_form.mesh):  # hosts must place arrays in the same order
                shards = reader.read_local_shards(placer.sharding)
                flat = {path: placer.put(path, value) for path, value in shards}
            else:
                flat = dict(reader.read(finish=placer.put))
        return unflatten_dict({path: flat[path] for path in self.parameters}, sep="/")

    def holds(self, params: Params) -> bool:
        """Whether the checkpoint has exactly the values of `params`."""
        flat = flatten_dict(params, sep="/")
        reader = WeightReader(self.checked_tensors(), self.names, self.shapes, WeightForm())
        return all(np.array_equal(on_host(flat[path]), value) for path, value in reader.read())

    def adopted(self, params: Any, name: str, weight_form: WeightForm) -> Params:
        """Validate a user's `params[name]`, and move it to the model's devices."""
        flat = flatten_dict(params, sep="/") if isinstance(params, Mapping) else {}
        try:
            shapes = self.shapes
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"the config does not describe a model: {error}") from None
        validation.validate_user_params(flat, shapes, name)
        placer = self._placer(weight_form)
        moved = {path: placer.put_if_elsewhere(path, flat[path]) for path in shapes}
        return unflatten_dict(moved, sep="/")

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

    def _placer(self, weight_form: WeightForm) -> ParameterPlacer:
        return ParameterPlacer(self.parameters, self.units, weight_form)
