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
    """How a quantized matrix is stored: as a tensor of codes and a tensor of scales."""

    codes: str  # the suffix of the codes' name
    scales: str  # the suffix of the scales' name
    kind: str  # the type of the codes, as safetensors names it
    block: tuple[int, int]  # the rows and columns that share a scale

    @property
    def is_gptq(self) -> bool:
        return self.kind == "I32"

    @property
    def has_minimums(self) -> bool:
        """Whether each byte holds two codes, and each scale is paired with a minimum."""
        return self.kind == "U8"

    @property
    def label(self) -> str:
        """The usual name of the codes' type."""
        if self.is_gptq or self.has_minimums:
            return "int4"
        return "int8" if self.kind == "I8" else "FP8"

    def stored_shapes(self, name: str, shape: Shape) -> dict[str, Shape]:
        """The shapes of the codes and then of the scales, for a matrix of `shape`."""
        *stack, rows, columns = shape
        grid = (*stack, math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1]))
        if self.is_gptq:
            shape = (columns // 8, rows)
            grid = grid[::-1]
        elif self.has_minimums:
            shape = (*stack, rows, columns // 2)
            grid = (*grid, 2)
        return {name + self.codes: shape, name + self.scales: grid}


@dataclass(frozen=True)
class AxisOrder:
    """How to reorder a tensor whose axes are not in the parameter's order."""

    # From the parameter's shape to the sizes that make up each stored axis.
    axes: Callable[..., tuple[Shape, ...]]
    order: tuple[int, ...]  # the stored axes in the parameter's order


@dataclass(frozen=True, eq=False)
class Source:
    """Where a parameter is stored: in one tensor, or in several of one shape to be stacked."""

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
    def is_stacked(self) -> bool:
        """Whether each of several tensors holds one matrix of the parameter."""
        return not isinstance(self.tensors, str)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.tensors,) if isinstance(self.tensors, str) else self.tensors

    @property
    def selection(self) -> tuple[Rows, ...]:
        """The index of the parameter within its tensor."""
        leading_axes = (slice(None),) * self.axis
        rows = slice(None) if self.rows is None else self.rows
        return (*leading_axes, rows)

    def stored_names(self, name: str) -> tuple[str, ...]:
        """The names under which the tensor `name` is stored: two if it is quantized."""
        if self.packing:
            return (name + self.packing.codes, name + self.packing.scales)
        return (name,)

    def part(self, parameter: Any, name: str) -> Any:
        """What the tensor `name` holds of the parameter: all of it, or one matrix of a stack."""
        if not self.is_stacked:
            return parameter
        index = self.names.index(name)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[index], parameter)

    def stored_shapes(self, parameter_shape: Shape) -> dict[str, Shape]:
        """The name and shape of each stored tensor that the parameter is made from."""
        shape = self.tensor_shape(parameter_shape)
        shapes: dict[str, Shape] = {}
        for name in self.names:
            shapes |= self.packing.stored_shapes(name, shape) if self.packing else {name: shape}
        if self.lengths:
            lengths_name, lengths_axis = self.lengths
            shapes[lengths_name] = tuple(
                size if axis == lengths_axis else 1 for axis, size in enumerate(shape)
            )
        return shapes

    def tensor_shape(self, parameter_shape: Shape) -> Shape:
        """The shape of one of `tensors`, before any quantization."""
        if self.layout:
            return tuple(math.prod(sizes) for sizes in self.layout.axes(*parameter_shape))
        if self.shape:
            return self.shape
        return parameter_shape[1:] if self.is_stacked else parameter_shape


# From a parameter's path, such as `backbone/layer_0/mlp/up/weight`. A table may list biases and
# gates that some configs lack, since only the parameters that the model has are looked up.
NameTable = dict[str, Source]


def under(path: str, table: Mapping[str, Source]) -> NameTable:
    """`table`, for the submodule at `path`."""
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
    """As `norms`, for gains that are stored less one."""
    return {path: replace(source, offset=1) for path, source in norms(prefix, **tensors).items()}


def fused(tensor: str, inputs: int, packing: Packing | None = None, **outputs: int) -> NameTable:
    """Matrices that are stored one above the other. `outputs` gives their rows, in that order."""
    shape = (sum(outputs.values()), inputs)
    table = {}
    start = 0
    for module, size in outputs.items():
        rows = slice(start, start + size)
        table[f"{module}/weight"] = Source(tensor, shape=shape, rows=rows, packing=packing)
        start += size
    return table


def attention_rows(config: BackboneConfig, index: int = 0) -> dict[str, int]:
    """The rows of each part of a layer's fused attention matrix, in their stored order."""
    attention = config.layers[index].mixer
    assert isinstance(attention, AttentionConfig)
    queries = attention.heads * attention.head_dim
    keys = attention.kv_heads * attention.head_dim
    gate = {"gate": queries} if attention.gated else {}
    return {"query": queries, **gate, "key": keys, "value": keys}


def each_expert(pattern: str, experts: int, packing: Packing | None = None) -> NameTable:
    """The experts' stacked matrices, where each expert has separate tensors.

    `pattern` is formatted with an expert's index and a projection's name.
    """
    table = {}
    for projection in ("gate", "up", "down"):
        tensors = tuple(pattern.format(expert, projection) for expert in range(experts))
        table[f"{projection}/weight"] = Source(tensors, packing=packing)
    return table


def by_group(groups: int, *widths: int) -> Int[np.ndarray, " rows"]:
    """The row order that brings each group's rows together.

    The tensor has a block for each of `widths`, and a block has that many rows for each group.
    """
    ends = np.cumsum(widths) * groups
    blocks = np.split(np.arange(ends[-1]), ends[:-1])
    return np.hstack([block.reshape(groups, -1) for block in blocks]).reshape(-1)


def _leaves(prefix: str, tensors: Mapping[str, str], weight_leaf: str) -> NameTable:
    """Two entries for each module: its `weight_leaf` and its bias."""
    table = {}
    for module, tensor in tensors.items():
        table[f"{module}/{weight_leaf}"] = Source(f"{prefix}{tensor}.weight")
        table[f"{module}/bias"] = Source(f"{prefix}{tensor}.bias")
    return table
