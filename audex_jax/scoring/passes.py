"""Cutting examples into forward passes that pad little and fit the memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from audex_jax.backend.memory import is_out_of_memory, working_bytes
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.sizes import bucket, data_shards, round_up, slots_for
from audex_jax.scoring.examples import MIN_LENGTH

Inputs = TypeVar("Inputs")

LENGTH_MULTIPLE = 32
LENGTHS_PER_DOUBLING = 4  # each length is a program to compile, and more of them pad less
SHORT_PASS = 256  # up to this length, padding costs less than compiling another shape would


class Pass(NamedTuple):
    """The examples of one forward pass, by their indices, and the shape that they are padded to."""

    indices: list[int]
    slots: int
    length: int


def padded_length(length: int) -> int:
    """Return the next of the lengths that passes have: 64, 96, ... 256, 320, 384, 448, 512, 640."""
    step = max(bucket(length) // (2 * LENGTHS_PER_DOUBLING), LENGTH_MULTIPLE)
    return max(round_up(length, step), MIN_LENGTH)


def in_passes(
    lengths: Sequence[int],
    max_slots: int,
    mesh: Mesh | None,
    build: Callable[[Pass], Inputs],
    fits: Callable[[Inputs], bool],
) -> Iterator[tuple[Pass, Inputs]]:
    """Yield passes over examples of these `lengths`, each with the inputs that `build` makes of it.

    The longest examples go first. A pass has `max_slots`, or a half, a quarter and so on if it
    would be mostly padding or would not fit. One example for each data shard always goes ahead.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        length = padded_length(lengths[order[start]])
        for slots in _halvings(slots_for(max_slots, mesh), mesh):
            indices = order[start : start + slots]
            is_smallest = slots == data_shards(mesh)
            if not is_smallest and _is_mostly_padding([lengths[i] for i in indices], length):
                continue
            candidate = Pass(indices, slots, length)
            inputs = build(candidate)
            if is_smallest or fits(inputs):
                break
        yield candidate, inputs
        start += len(indices)


def _halvings(slots: int, mesh: Mesh | None) -> Iterator[int]:
    """Yield `slots`, its half and so on, down to one for each data shard."""
    yield slots
    while slots > data_shards(mesh):
        slots = slots_for(math.ceil(slots / 2), mesh)
        yield slots


def _is_mostly_padding(lengths: Sequence[int], padded: int) -> bool:
    return padded > SHORT_PASS and 2 * sum(lengths) < padded * len(lengths)


class MemoryBudget:
    """Tells which inputs of one program fit beside `weights`, by the compiler's own account."""

    def __init__(self, weights: PyTree, mesh: Mesh | None) -> None:
        self._weight_bytes = size_in_bytes(weights)
        self._mesh = mesh
        self._verdicts: dict[tuple[tuple[int, ...], ...], bool] = {}

    def fits(self, inputs: Inputs, lower: Callable[[Inputs], jax.stages.Lowered]) -> bool:
        """Whether the program that `lower` gives has room to run. A later call reuses its code."""
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(inputs))
        if shapes not in self._verdicts:
            self._verdicts[shapes] = _needed_bytes(lower(inputs)) <= self._spare_bytes
        return self._verdicts[shapes]

    @cached_property
    def _spare_bytes(self) -> int:
        return working_bytes(self._mesh, self._weight_bytes)


def _needed_bytes(program: jax.stages.Lowered) -> float:
    """What a program allocates on each device, with room for a running sum of its outputs."""
    try:
        memory = program.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:  # a GPU's compiler tries its products out
        if not is_out_of_memory(error):
            raise
        return math.inf
    assert memory is not None
    return memory.temp_size_in_bytes + 2 * memory.output_size_in_bytes
