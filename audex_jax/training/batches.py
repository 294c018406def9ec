"""Which examples each step learns from. A step's batch depends on the step alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from audex_jax.common.sizes import bucket, round_up, slots_for
from audex_jax.scoring.examples import MIN_LENGTH, Example, collated
from audex_jax.scoring.scores import placed
from audex_jax.training.recipe import Recipe
from sampling.scoring import Batch

LENGTH_STEP = 32


class Batches:
    def __init__(
        self, examples: Sequence[Example], longest: int, recipe: Recipe, mesh: Mesh | None
    ) -> None:
        self._examples, self._recipe, self._mesh = examples, recipe, mesh
        self._slots = slots_for(min(recipe.batch_size, len(examples)), mesh)
        self._longest = round_up(longest, LENGTH_STEP)
        self._buckets = np.array([self._bucket([own]) for own in examples])

    def at(self, step: int) -> list[Example]:
        """Each epoch is shuffled, and then examples of one bucket of lengths go together."""
        recipe, count = self._recipe, len(self._examples)
        size = recipe.batch_size * recipe.accumulate
        epoch, turn = divmod(step, groups := math.ceil(count / size))
        rng = np.random.default_rng([recipe.seed, epoch])
        order = rng.permutation(count)
        order = order[np.argsort(self._buckets[order], kind="stable")]
        members = np.array_split(order, groups)[rng.permutation(groups)[turn]]
        is_null = rng.random(count) < recipe.null_dropout
        return [
            replace(self._examples[index], seed=(recipe.seed, step, index), is_null=is_null[index])
            for index in members
        ]

    def parts(self, examples: Sequence[Example]) -> list[Batch]:
        groups = (examples[at : at + self._slots] for at in range(0, len(examples), self._slots))
        return [placed(collated(own, self._slots, self._bucket(own)), self._mesh) for own in groups]

    def _bucket(self, examples: Sequence[Example]) -> int:
        return min(bucket(max(map(len, examples)), MIN_LENGTH), self._longest)
