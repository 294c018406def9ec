"""Which examples each step learns from. A step's batch depends on the step alone.

A step's batch is cut into micro-batches, each of which is one forward pass. Their gradients add up.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from jax.sharding import Mesh
from more_itertools import chunked

from audex_jax.common.sizes import bucket, round_up, slots_for
from audex_jax.scoring.examples import MIN_LENGTH, Example, collated
from audex_jax.scoring.scores import placed
from audex_jax.training.recipe import Recipe
from sampling.scoring import Batch

Row = TypeVar("Row")

LENGTH_MULTIPLE = 32  # the longest examples are padded to a multiple of this, not to a power of two


class Batches:
    """The batches of supervised fine-tuning, in which examples of like length go together.

    `max_length` is that of the longest example that `micro_batches` will be given.
    """

    def __init__(
        self, examples: Sequence[Example], max_length: int, recipe: Recipe, mesh: Mesh | None
    ) -> None:
        self._examples = examples
        self._recipe = recipe
        self._mesh = mesh
        self._micro_batch_size = slots_for(min(recipe.batch_size, len(examples)), mesh)
        self._max_padded_length = round_up(max_length, LENGTH_MULTIPLE)
        self._padded_lengths = np.array([self._padded_length(len(example)) for example in examples])

    def at(self, step: int) -> list[Example]:
        """The examples of `step`, of which `null_dropout` have the null condition."""
        recipe = self._recipe
        num_examples = len(self._examples)
        steps_per_epoch = math.ceil(num_examples / recipe.rows_per_step)
        epoch, step_in_epoch = divmod(step, steps_per_epoch)

        # Shuffle the examples, sort them by padded length, cut them up, and shuffle the batches.
        rng = np.random.default_rng([recipe.seed, epoch])
        shuffled = rng.permutation(num_examples)
        by_length = shuffled[np.argsort(self._padded_lengths[shuffled], kind="stable")]
        batches = np.array_split(by_length, steps_per_epoch)
        batch_order = rng.permutation(steps_per_epoch)
        is_null = rng.random(num_examples) < recipe.null_dropout

        return [
            replace(self._examples[index], seed=(recipe.seed, step, index), is_null=is_null[index])
            for index in batches[batch_order[step_in_epoch]]
        ]

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        """`examples` as micro-batches on the devices."""
        size = self._micro_batch_size
        batches = []
        for chunk in chunked(examples, size):
            length = self._padded_length(max(len(example) for example in chunk))
            batches.append(collate(chunk, size=size, mesh=self._mesh, length=length))
        return batches

    def _padded_length(self, length: int) -> int:
        return min(bucket(length, MIN_LENGTH), self._max_padded_length)


def select_rows(rows: Sequence[Row], step: int, recipe: Recipe) -> list[Row]:
    """The prompts or pairs of a `step` of post-training. Each epoch is shuffled."""
    rows_per_step = min(recipe.rows_per_step, len(rows))
    steps_per_epoch = math.ceil(len(rows) / rows_per_step)
    epoch, step_in_epoch = divmod(step, steps_per_epoch)
    shuffled = np.random.default_rng([recipe.seed, epoch]).permutation(len(rows))
    start = step_in_epoch * rows_per_step
    # An epoch's last step wraps around, so that every step has the same shapes.
    indices = shuffled.take(range(start, start + rows_per_step), mode="wrap")
    return [rows[index] for index in indices.tolist()]


def collate(
    examples: Sequence[Example], *, size: int, mesh: Mesh | None, length: int | None = None
) -> Batch:
    """`examples` as a batch of `size` on the devices, padded to `length` or to a power of two."""
    return placed(collated(examples, size, length), mesh)
