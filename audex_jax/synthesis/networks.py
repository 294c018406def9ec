"""The networks that only some tasks need, such as encoders. Each loads on first use."""

from typing import Any, Self

from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.engine.runtime import check_numbers
from audex_jax.families.base import Family
from modeling.weights import Params


class OptionalNetworks:
    """The modules that have been asked for, by name, and their weights."""

    def __init__(self, device: Any, weights: dict[Any, Params] | None = None) -> None:
        self._device = device
        self._modules: dict[str, Any] = {}
        self._weights = {} if weights is None else weights  # by module

    def for_another_config(self) -> Self:
        """Return an empty one that shares the weights of each module that stays the same."""
        return type(self)(self._device, self._weights)

    def get(self, family: Family[Any], name: str) -> tuple[Any, Params]:
        """Return the module and the parameters of the family's network of this `name`."""
        if name not in self._modules:
            network = family.network(name)
            if network.module not in self._weights:
                params = network.load(network.checked_tensors(), WeightForm(device=self._device))
                check_numbers(params)  # an encoder would turn NaN into code 0
                self._weights[network.module] = params
            self._modules[name] = network.module
        module = self._modules[name]
        return module, self._weights[module]
