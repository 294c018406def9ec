"""Opening a model's configs, whether it is published or converted, without reading a weight."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from audex_jax.backend.devices import make_mesh, mesh_sizes
from audex_jax.checkpoint.loading.reader import Weights
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.base_weights import BaseWeights
from audex_jax.checkpoint.saving.conversion import Conversion, open_conversion
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.families import find_model, open_family
from audex_jax.families.base import Family, Parts
from audex_jax.options.bounds import Number
from sampling.declarations import MAX_COUNT


@dataclass(frozen=True)
class OpenModel:
    """A model whose configs have been read, and whose weights have not."""

    family: Family[Any]
    parts: Parts
    conversion: Conversion | None

    @cached_property
    def lm(self) -> Network:
        return self.family.network("lm")

    @cached_property
    def codec(self) -> Network:
        return self.family.network("codec")

    @cached_property
    def checkpoint(self) -> BaseWeights:
        """The language model's stored weights, published or converted."""
        if self.conversion:
            return BaseWeights.from_saved(self.lm, self.conversion.lm, self.conversion.fingerprint)
        return BaseWeights(self.lm)

    @property
    def saved_mesh(self) -> Mesh | None:
        """The mesh that the model was converted for, if this process has the devices."""
        sizes = self.conversion.mesh if self.conversion else None
        if sizes and math.prod(mesh_sizes(sizes)) <= jax.local_device_count():
            return make_mesh(sizes)
        return None

    def checked_weights(self) -> Weights:
        """Return the language model's weights, with names and shapes checked."""
        return self.lm.checked_weights(self.checkpoint.saved)


def open_model(source: StrPath, revision: str | None, parts: Parts) -> OpenModel:
    """Find a model and read its configs. A conversion remembers the `parts` that it was given."""
    repository = find_model(source, revision)
    conversion = open_conversion(repository)
    if conversion:
        repository = conversion.files
        codec = parts.codec or conversion.codec
        if parts.experts and Path(parts.experts) != Path(conversion.experts or ""):
            raise InputError(
                f"{repository.name} holds the experts that it was converted with; "
                "leave out experts, or convert the published model again with them"
            )
        parts = replace(parts, codec=codec, experts=conversion.experts)
    return OpenModel(open_family(repository, parts), parts, conversion)


def weight_form_for(dtype: str, quantize: str | None, expert_layers: int | None) -> WeightForm:
    """Check the arguments of `load` that say how the weights are held."""
    if expert_layers is not None:
        expert_layers = Number(int, 0, MAX_COUNT).check("device_expert_layers", expert_layers)
    return WeightForm(dtype, quantize, expert_layers=expert_layers)
