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
    """One piece of speech after its prompt."""

    prompt: Prompt
    sampled: Rows  # arrays of shape [steps, ...]
    ends: bool  # the speech is complete, rather than cut off
    seed: tuple[int, ...] = (0,)  # of Ming's noise
    is_null: bool = False  # it is learnt without its condition, as guidance needs some to be
    settings: Options = field(default_factory=dict)  # under which it was sampled, if it was

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.sampled)[0])

    def __len__(self) -> int:
        return len(self.prompt) + self.steps

    @property
    def rows(self) -> Rows:
        """The rows of the prompt and then those of the speech."""
        return self.rows_in(self._branch)

    @property
    def start(self) -> int:
        """Where the speech begins."""
        return self.start_in(self._branch)

    @property
    def has_unconditional_branch(self) -> bool:
        return len(jax.tree.leaves(self.prompt.rows)[0]) > 1

    @property
    def _branch(self) -> int:
        return -1 if self.is_null else 0

    def start_in(self, branch: int) -> int:
        return self.prompt.lengths[branch] if self.prompt.lengths else len(self.prompt)

    def rows_in(self, branch: int) -> Rows:
        def concatenate(prompt: np.ndarray, sampled: np.ndarray) -> np.ndarray:
            prompt = prompt[branch, : self.start_in(branch)]
            return np.concatenate([prompt, sampled.astype(prompt.dtype)])

        return jax.tree.map(concatenate, self.prompt.rows, self.sampled)

    def cfg_scales(self, length: int) -> Float[np.ndarray, " length-1"]:
        """Return the guidance under which each row but the first was sampled."""
        steps = np.arange(1, length) - self.start
        first = self.settings.get("cfg_start", 0)
        end = self.settings.get("cfg_end", length)
        is_guided = (steps >= first) & (steps < end)
        return np.where(is_guided, self.settings.get("cfg_scale", 1), 1).astype(np.float32)


def collated(
    examples: Sequence[Example], size: int | None = None, length: int | None = None
) -> Batch:
    """Return a batch that is padded to `length` rows, and to `size` slots that have no loss."""
    length = length or bucket(max(map(len, examples)), MIN_LENGTH)
    padding = [examples[0]] * ((size or 0) - len(examples))
    slots = [*examples, *padding]
    loss_mask = np.zeros((len(slots), length), bool)
    for slot, example in enumerate(examples):
        loss_mask[slot, example.start : example.start + example.steps] = True

    seeds = [np.random.SeedSequence(example.seed).generate_state(2) for example in slots]
    temperatures = [example.settings.get("temperature", 1) for example in slots]
    arrays: dict[str, Any] = {
        "rows": _stack((example.rows for example in slots), length),
        "loss_mask": loss_mask,
        "ends": np.array([example.ends for example in slots]),
        "is_null": np.array([example.is_null for example in slots]),
        "seed": np.array(seeds),
    }
    policy: dict[str, Any] = {"temperature": np.array(temperatures, np.float32)}
    if all(example.has_unconditional_branch for example in slots):
        lags = [example.start_in(1) - example.start for example in slots]
        arrays["unconditional"] = _stack((example.rows_in(1) for example in slots), length)
        arrays["lag"] = np.array(lags, np.int32)
        if any(example.settings.get("cfg_scale", 1) > 1 for example in slots):
            policy["cfg_scale"] = np.stack([example.cfg_scales(length) for example in slots])
    return Batch(**arrays, sampled_under=Policy(**policy))


def _stack(sequences: Iterable[Rows], length: int) -> Rows:
    def stack(*arrays: np.ndarray) -> np.ndarray:
        return np.stack([padded(array, length) for array in arrays])

    return jax.tree.map(stack, *sequences)
