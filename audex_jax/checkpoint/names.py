"""Name tables: where in a checkpoint each parameter is found."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor, or several of one shape to be stacked."""

    tensors: str | tuple[str, ...]
    # The stored shape, if it is not the parameter's.
    shape: Shape | None = None
    # The stored rows that the parameter takes, in the parameter's order.
    rows: slice | Int[np.ndarray, " rows"] | None = None
    # Under weight normalisation the tensor is a direction, and this one gives a length for each
    # index of the axis named.
    lengths: tuple[str, int] | None = None

    def stored_shapes(self, parameter: Shape) -> dict[str, Shape]:
        if not isinstance(self.tensors, str):
            return dict.fromkeys(self.tensors, self.shape or parameter[1:])
        shapes = {self.tensors: (shape := self.shape or parameter)}
        if self.lengths:
            name, kept = self.lengths
            shapes[name] = tuple(size if axis == kept else 1 for axis, size in enumerate(shape))
        return shapes


# From a parameter's path, such as `backbone/layer_0/mlp/up/weight`. A table may list biases and
# gates that a given config lacks; only the model's own parameters are looked up.
NameTable = dict[str, Source]


def under(path: str, table: Mapping[str, Source]) -> NameTable:
    return {f"{path}/{name}": source for name, source in table.items()}


def linears(prefix: str, **tensors: str) -> NameTable:
    """The weight and bias of each named module."""
    return _leaves(prefix, tensors, "weight")


def convolutions(prefix: str, **tensors: str) -> NameTable:
    """The kernel and bias of each named convolution."""
    return _leaves(prefix, tensors, "kernel")


def norms(prefix: str, **tensors: str) -> NameTable:
    """The gain and bias of each named norm."""
    return _leaves(prefix, tensors, "gain")


def _leaves(prefix: str, tensors: Mapping[str, str], weight_leaf: str) -> NameTable:
    return {
        f"{module}/{leaf}": Source(f"{prefix}{tensor}.{stored}")
        for module, tensor in tensors.items()
        for leaf, stored in ((weight_leaf, "weight"), ("bias", "bias"))
    }
