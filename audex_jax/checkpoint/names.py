"""Name tables: where in a checkpoint each parameter is found, and in what form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from modeling.config import AttentionConfig, BackboneConfig

Shape = tuple[int, ...]
Rows = slice | Int[np.ndarray, " rows"]


@dataclass(frozen=True)
class Packing:
    """A quantized tensor is stored as two, whose names are its own with these endings."""

    codes: str
    scales: str
    kind: str  # of the codes, as safetensors names it; U8 holds two, and has minimums as well
    block: tuple[int, int]

    @property
    def is_gptq(self) -> bool:
        return self.kind == "I32"

    def stored_shapes(self, name: str, shape: Shape) -> dict[str, Shape]:
        *stack, rows, columns = shape
        grid = (*stack, math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1]))
        if self.is_gptq:
            shape, grid = (columns // 8, rows), grid[::-1]
        if self.kind == "U8":
            shape, grid = (*stack, rows, columns // 2), (*grid, 2)
        return {name + self.codes: shape, name + self.scales: grid}


@dataclass(frozen=True)
class AxisOrder:
    """A tensor whose axes are in another order than the parameter's."""

    # From the parameter's shape to the sizes that make up each stored axis.
    axes: Callable[..., tuple[Shape, ...]]
    order: tuple[int, ...]  # the stored axes in the parameter's order


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor, or several of one shape to be stacked."""

    tensors: str | tuple[str, ...]
    # The stored shape, if it is not the parameter's.
    shape: Shape | None = None
    # The indices along `axis` that the parameter takes, in the parameter's order.
    rows: Rows | None = None
    axis: int = 0
    # Under weight normalisation the tensor is a direction, and this one gives a length for each
    # index of the axis named.
    lengths: tuple[str, int] | None = None
    offset: float = 0.0  # added on reading, for a gain that is stored less one
    packing: Packing | None = None
    layout: AxisOrder | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.tensors,) if isinstance(self.tensors, str) else self.tensors

    @property
    def selection(self) -> tuple[Rows, ...]:
        """The index of the parameter within its tensor."""
        return (slice(None),) * self.axis + (slice(None) if self.rows is None else self.rows,)

    def stored_names(self, name: str) -> tuple[str, ...]:
        return (name + self.packing.codes, name + self.packing.scales) if self.packing else (name,)

    def part(self, parameter: Any, name: str) -> Any:
        """What the tensor `name` holds of the parameter: all of it, or one matrix of a stack."""
        if isinstance(self.tensors, str):
            return parameter
        index = self.tensors.index(name)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[index], parameter)

    def stored_shapes(self, parameter: Shape) -> dict[str, Shape]:
        shape = self.shape or (parameter if isinstance(self.tensors, str) else parameter[1:])
        if self.layout:
            shape = tuple(map(math.prod, self.layout.axes(*parameter)))
        shapes: dict[str, Shape] = {}
        for name in self.names:
            shapes |= self.packing.stored_shapes(name, shape) if self.packing else {name: shape}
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


def centred_norms(prefix: str, **tensors: str) -> NameTable:
    return {path: replace(source, offset=1) for path, source in norms(prefix, **tensors).items()}


def fused(tensor: str, inputs: int, packing: Packing | None = None, **outputs: int) -> NameTable:
    """Matrices that are stored one above the other, in the order given."""
    ends = np.cumsum(list(outputs.values())).tolist()
    return {
        f"{module}/weight": Source(
            tensor, (ends[-1], inputs), slice(end - size, end), packing=packing
        )
        for (module, size), end in zip(outputs.items(), ends, strict=True)
    }


def attention_rows(config: BackboneConfig, index: int = 0) -> dict[str, int]:
    """The rows of each part of a layer's fused attention matrix, in their stored order."""
    attention = config.layers[index].mixer
    assert isinstance(attention, AttentionConfig)
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    gate = {"gate": queries} if attention.gated else {}
    return {"query": queries, **gate, "key": keys, "value": keys}


def each_expert(pattern: str, experts: int, packing: Packing | None = None) -> NameTable:
    """Stacks from a tensor for each expert. `pattern` takes its index and a projection's name."""
    return {
        f"{name}/weight": Source(
            tuple(pattern.format(e, name) for e in range(experts)), packing=packing
        )
        for name in ("gate", "up", "down")
    }


def by_group(groups: int, *widths: int) -> Int[np.ndarray, " rows"]:
    """Stored blocks that each span all groups, reordered as groups that span all blocks."""
    ends = np.cumsum(widths) * groups
    blocks = np.split(np.arange(ends[-1]), ends[:-1])
    return np.hstack([block.reshape(groups, -1) for block in blocks]).reshape(-1)


def _leaves(prefix: str, tensors: Mapping[str, str], weight_leaf: str) -> NameTable:
    return {
        f"{module}/{leaf}": Source(f"{prefix}{tensor}.{stored}")
        for module, tensor in tensors.items()
        for leaf, stored in ((weight_leaf, "weight"), ("bias", "bias"))
    }
