"""Reading all of a network's parameters, from published tensors or from orbax."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams, ShardingOf
from audex_jax.checkpoint.loading.fine_tuned import form_that_keeps_changes
from audex_jax.checkpoint.loading.parameters import read_parameter, stored_form
from audex_jax.checkpoint.loading.shards import read_shards
from audex_jax.checkpoint.loading.threads import map_in_threads
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.names import NameTable, Shape
from audex_jax.checkpoint.tensors import Tensors

log = logging.getLogger(__name__)

Weights = Tensors | OrbaxParams


def loaded_forms(
    weights: Weights | None, names: NameTable, shapes: Mapping[str, Shape], weight_form: WeightForm
) -> dict[str, Any]:
    """The shapes and types that the parameters will have once they are read, by path."""
    forms = {}
    for path, shape in shapes.items():
        if isinstance(weights, OrbaxParams):
            stored = weights.forms[path]
        else:
            stored = stored_form(weights, names[path], shape)
        forms[path] = weight_form.converted_form(path, stored)
    return forms


@dataclass(frozen=True)
class WeightReader:
    """Reads each parameter in `shapes` from `weights`, and converts it to `weight_form`."""

    weights: Weights
    names: NameTable
    shapes: Mapping[str, Shape]
    weight_form: WeightForm

    def read(
        self, finish: Callable[[str, Any], Any] = lambda path, value: value
    ) -> Iterator[tuple[str, Any]]:
        """Yield each path with `finish(path, value)`, which runs in the thread that read it."""
        weights = self.weights
        if isinstance(weights, OrbaxParams):
            for path, value in self._read_saved(weights):
                yield path, finish(path, value)
            return

        def read_one(path: str) -> Any:
            convert = partial(self.weight_form.convert, path)
            value = read_parameter(weights.read, self.names[path], self.shapes[path], convert)
            return finish(path, value)

        yield from map_in_threads(read_one, self._float32_bytes())

    def read_local_shards(self, sharding_of: ShardingOf) -> Iterator[tuple[str, Any]]:
        """As `read`, but onto a mesh, and each host reads only what its devices hold."""
        weights = self.weights
        forms = loaded_forms(weights, self.names, self.shapes, self.weight_form)
        if isinstance(weights, OrbaxParams):
            if all(weights.forms[path] == form for path, form in forms.items()):
                yield from weights.read(sharding_of)
            else:  # converting takes whole parameters
                yield from self.read()
            return

        def read_one(path: str) -> Any:
            return read_shards(
                weights,
                source=self.names[path],
                form=forms[path],
                convert=partial(self.weight_form.convert, path),
                sharding_of=partial(sharding_of, path),
            )

        yield from map_in_threads(read_one, self._float32_bytes())

    def _read_saved(self, saved: OrbaxParams) -> Iterator[tuple[str, Any]]:
        """Yield each path with its converted value. Saved weights may hold a fine-tuning."""
        widened = []
        for path, value in saved.read():
            if path not in self.shapes:
                continue
            form = form_that_keeps_changes(path, value, self.weight_form)
            if form != self.weight_form:
                widened.append(path)
            yield path, form.convert(path, value)
        if widened:
            log.warning(
                "%s: %d matrices are held wider than was asked, since rounding would undo their "
                "training",
                saved.origin,
                len(widened),
            )

    def _float32_bytes(self) -> dict[str, int]:
        """The size of each parameter as float32, the widest form that it is read into."""
        return {path: 4 * math.prod(shape) for path, shape in self.shapes.items()}
