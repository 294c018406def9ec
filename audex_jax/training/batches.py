"""Which rows each step learns from. That depends on the step alone, so a run resumes exactly."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from audex_jax.scoring.passes import padded_length
from audex_jax.training.recipe import Recipe
from audex_jax.training.rows import TrainingRow
from audex_jax.training.splits import Subset

T = TypeVar("T")

STEPS_SORTED_TOGETHER = 64  # more pad less, and fewer mix the rows better
PREFETCHED_STEPS = 8


class LengthGroupedSampler:
    """Shuffles each epoch, and gives each step rows of like length."""

    def __init__(self, rows: Subset, recipe: Recipe) -> None:
        self._rows = rows
        self._recipe = recipe
        self._batches_in = lru_cache(maxsize=2)(self._build_window)

    def positions_at(self, step: int) -> list[int]:
        """Where in the set the rows of `step` are."""
        steps_per_epoch = math.ceil(len(self._rows) / self._recipe.rows_per_step)
        epoch, step_in_epoch = divmod(step, steps_per_epoch)
        window, step_in_window = divmod(step_in_epoch, STEPS_SORTED_TOGETHER)
        return self._batches_in(epoch, window)[step_in_window]

    def _build_window(self, epoch: int, window: int) -> list[list[int]]:
        """Take the next rows of the shuffled epoch, sort them, cut them up, and shuffle again."""
        recipe = self._recipe
        size = STEPS_SORTED_TOGETHER * recipe.rows_per_step
        shuffled = _shuffled_range(len(self._rows), recipe.seed, epoch)
        end = min((window + 1) * size, len(self._rows))
        positions = [shuffled[index] for index in range(window * size, end)]
        # Rows that are padded alike stay shuffled, or a small set would repeat its batches.
        positions.sort(key=lambda position: padded_length(self._rows.length_at(position)))
        batches = np.array_split(positions, math.ceil(len(positions) / recipe.rows_per_step))
        order = np.random.default_rng([recipe.seed, epoch, window]).permutation(len(batches))
        return [batches[index].tolist() for index in order]


def select_rows(rows: Subset, step: int, recipe: Recipe) -> list[TrainingRow]:
    """The prompts or pairs of a `step` of post-training. Each epoch is shuffled."""
    rows_per_step = min(recipe.rows_per_step, len(rows))
    steps_per_epoch = math.ceil(len(rows) / rows_per_step)
    epoch, step_in_epoch = divmod(step, steps_per_epoch)
    shuffled = _shuffled_range(len(rows), recipe.seed, epoch)
    start = step_in_epoch * rows_per_step
    # An epoch's last step wraps around, so that every step has the same shapes.
    return [rows[shuffled[index % len(rows)]] for index in range(start, start + rows_per_step)]


def _shuffled_range(size: int, seed: int, epoch: int) -> Sequence[int]:
    """The numbers below `size` in a random order, each of which is computed when it is read."""
    import grain  # slow to import

    (epoch_seed,) = np.random.SeedSequence([seed, epoch]).generate_state(1)
    return grain.MapDataset.range(size).shuffle(int(epoch_seed))


class Prefetcher(Generic[T]):
    """Calls `load` for the coming steps in a thread, while the device works on this one."""

    def __init__(self, load: Callable[[int], T], num_steps: int) -> None:
        self._load = load
        self._num_steps = num_steps
        self._next_step: int | None = None
        self._loaded: Iterator[T] = iter(())

    def at(self, step: int) -> T:
        """What `load` gives for `step`."""
        import grain  # slow to import

        if step != self._next_step:
            steps = grain.MapDataset.range(step, self._num_steps)
            options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCHED_STEPS)
            self._loaded = iter(steps.map(self._load).to_iter_dataset(options))
        self._next_step = step + 1
        return next(self._loaded)
