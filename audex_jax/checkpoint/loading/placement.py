"""Choosing the devices and the memory for each parameter, and putting it there."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import NamedSharding, Sharding

from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.names import Shape
from modeling.axes import RULES, WHOLE_ON_EACH_DEVICE, factor_axes, sharding_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParameterPlacer:
    """Places a network's parameters as `weight_form` asks. A quantized one has several arrays."""

    parameters: Mapping[str, nn.Partitioned]
    units: Mapping[str, int]  # see `whole_units`
    weight_form: WeightForm

    def sharding(self, path: str, shape: Shape) -> NamedSharding:
        """How an array is divided over the mesh.

        It is one of a parameter's arrays, or a LoRA's factor if `path` ends in `/down` or `/up`.
        """
        mesh = self.weight_form.mesh
        assert mesh
        if path in self.parameters:
            axes = self.parameters[path].names
        else:
            path, _, factor = path.rpartition("/")
            axes = factor_axes(self.parameters[path].names, factor)
        if path.startswith(WHOLE_ON_EACH_DEVICE):
            axes = tuple(None if axis in RULES else axis for axis in axes)
        return sharding_for(mesh, axes, shape, self.units, self.weight_form.fsdp)

    def put(self, path: str, value: Any) -> Any:
        """Transfer a parameter to its devices, and wait until it is there."""
        return jax.tree.map(lambda array: self._put_array(path, array), value)

    def put_if_elsewhere(self, path: str, value: Any) -> Any:
        """As `put`, but tracers and arrays that are on the right devices stay as they are."""

        def put_array(array: Any) -> jax.Array:
            return array if self._is_in_place(array) else self._put_array(path, array)

        return jax.tree.map(put_array, value)

    def put_abstract(self, path: str, form: Any) -> Any:
        """As `put`, for shapes that hold no values."""

        def with_sharding(array: Any) -> jax.ShapeDtypeStruct:
            sharding = self._destination(path, array.shape)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(with_sharding, form)

    def warn_of_replicated_axes(self) -> None:
        """Log the logical axes that the mesh should divide, and cannot."""
        mesh = self.weight_form.mesh
        if not mesh:
            return
        replicated = set()
        for parameter in self.parameters.values():
            sharding = sharding_for(mesh, parameter.names, parameter.value.shape, self.units)
            for axis, mesh_axis in zip(parameter.names, sharding.spec, strict=True):
                if axis in RULES and mesh_axis is None:
                    replicated.add(axis)
        if replicated:
            log.warning(
                "A mesh of model=%d does not divide these axes, so they are replicated: %s",
                mesh.shape["model"],
                ", ".join(sorted(replicated)),
            )

    def _put_array(self, path: str, array: Any) -> jax.Array:
        destination = self._destination(path, array.shape)
        return jax.device_put(array, destination, may_alias=True).block_until_ready()

    def _destination(self, path: str, shape: Shape) -> Sharding | None:
        """Where an array of the parameter goes, or None if that is left to JAX."""
        destination: Sharding | None = None
        if self.weight_form.mesh:
            destination = self.sharding(path, shape)
        elif self.weight_form.device is not None:
            destination = jax.device_put(0, self.weight_form.device).sharding
        if self.weight_form.is_on_host(path):
            destination = destination or jax.device_put(0).sharding
            return destination.with_memory_kind("pinned_host")
        return destination

    def _is_in_place(self, array: Any) -> bool:
        if isinstance(array, jax.core.Tracer):
            return True
        if not isinstance(array, jax.Array):
            return False
        if self.weight_form.mesh:
            return array.devices() == set(self.weight_form.mesh.devices.flat)
        return self.weight_form.device is None or array.devices() == {self.weight_form.device}
