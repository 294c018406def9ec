"""Known speech as the rows that a model would have sampled, and batches of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from audex_jax.common.sizes import bucket, padded
from audex_jax.engine.jobs import Prompt
from sampling.scoring import Batch
from sampling.step import Rows

MIN_LENGTH = 64


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    sampled: Rows  # arrays of shape [steps, ...]
    ends: bool
    seed: tuple[int, ...] = (0,)  # of Ming's noise
    is_null: bool = False

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.sampled)[0])

    def __len__(self) -> int:
        return len(self.prompt) + self.steps

    @property
    def rows(self) -> Rows:
        branch = -1 if self.is_null else 0
        return jax.tree.map(
            lambda asked, sampled: np.concatenate([asked[branch], sampled.astype(asked.dtype)]),
            self.prompt.rows,
            self.sampled,
        )


def collated(
    examples: Sequence[Example], size: int | None = None, length: int | None = None
) -> Batch:
    """Padded to `length`, and to `size` with slots in which nothing was sampled."""
    length = length or bucket(max(map(len, examples)), MIN_LENGTH)
    slots = [*examples, *[examples[0]] * ((size or 0) - len(examples))]
    places = np.arange(length)
    loss_mask = np.array([(places >= len(own.prompt)) & (places < len(own)) for own in slots])
    loss_mask[len(examples) :] = False
    fields: dict[str, Any] = {
        "rows": jax.tree.map(
            lambda *rows: np.stack([padded(own, length) for own in rows]),
            *(own.rows for own in slots),
        ),
        "loss_mask": loss_mask,
        "ends": np.array([own.ends for own in slots]),
        "is_null": np.array([own.is_null for own in slots]),
        "seed": np.array([np.random.SeedSequence(own.seed).generate_state(2) for own in slots]),
    }
    return Batch(**fields)
