"""Known speech as the rows that a model would have sampled, and batches of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from audex_jax.common.sizes import bucket, padded
from audex_jax.engine.jobs import Prompt
from audex_jax.options.schema import Options
from sampling.scoring import Batch, Policy
from sampling.step import Rows

MIN_LENGTH = 64


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    sampled: Rows  # arrays of shape [steps, ...]
    ends: bool
    seed: tuple[int, ...] = (0,)  # of Ming's noise
    is_null: bool = False
    settings: Options = field(default_factory=dict)  # under which it was sampled, if it was

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.sampled)[0])

    def __len__(self) -> int:
        return len(self.prompt) + self.steps

    @property
    def rows(self) -> Rows:
        return self.branch(-int(self.is_null))

    @property
    def start(self) -> int:
        """Where the speech begins."""
        return self.start_in(-int(self.is_null))

    def start_in(self, branch: int) -> int:
        return self.prompt.lengths[branch] if self.prompt.lengths else len(self.prompt)

    def branch(self, index: int) -> Rows:
        def joined(asked: np.ndarray, sampled: np.ndarray) -> np.ndarray:
            return np.concatenate(
                [asked[index, : self.start_in(index)], sampled.astype(asked.dtype)]
            )

        return jax.tree.map(joined, self.prompt.rows, self.sampled)

    def cfg_scales(self, length: int) -> Float[np.ndarray, " length-1"]:
        """For each row but the first."""
        steps, settings = np.arange(1, length) - self.start, self.settings
        is_guided = (steps >= settings.get("cfg_start", 0)) & (
            steps < settings.get("cfg_end", length)
        )
        return np.where(is_guided, settings.get("cfg_scale", 1), 1).astype(np.float32)


def collated(
    examples: Sequence[Example], size: int | None = None, length: int | None = None
) -> Batch:
    """Padded to `length`, and to `size` with slots in which nothing was sampled."""
    length = length or bucket(max(map(len, examples)), MIN_LENGTH)
    slots = [*examples, *[examples[0]] * ((size or 0) - len(examples))]
    places = np.arange(length)
    loss_mask = np.array(
        [(places >= own.start) & (places < own.start + own.steps) for own in slots]
    )
    loss_mask[len(examples) :] = False

    def stacked(each: Iterable[Rows]) -> Rows:
        return jax.tree.map(lambda *rows: np.stack([padded(own, length) for own in rows]), *each)

    policy: list[Any] = [np.array([own.settings.get("temperature", 1) for own in slots], "f4")]
    fields: dict[str, Any] = {
        "rows": stacked(own.rows for own in slots),
        "loss_mask": loss_mask,
        "ends": np.array([own.ends for own in slots]),
        "is_null": np.array([own.is_null for own in slots]),
        "seed": np.array([np.random.SeedSequence(own.seed).generate_state(2) for own in slots]),
    }
    if all(len(jax.tree.leaves(own.prompt.rows)[0]) > 1 for own in slots):
        fields["unconditional"] = stacked(own.branch(1) for own in slots)
        fields["lag"] = np.array([own.start_in(1) - own.start for own in slots], np.int32)
        if any(own.settings.get("cfg_scale", 1) > 1 for own in slots):
            policy.append(np.stack([own.cfg_scales(length) for own in slots]))
    return Batch(**fields, sampled_under=Policy(*policy))
