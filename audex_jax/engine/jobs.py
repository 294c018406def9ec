"""One prompt on its way through the decode loop."""

from dataclasses import dataclass, field
from enum import StrEnum

import jax
import numpy as np
from jaxtyping import Int

from audex_jax.engine.timing import Timing
from audex_jax.errors import GenerationError
from sampling.settings import Stop
from sampling.step import Cursor, Memory, Program, Rows


class StopReason(StrEnum):
    EOS = "eos"
    AUDIO_END = "audio_end"
    MAX_STEPS = "max_steps"
    CONTEXT_LIMIT = "context_limit"

    @property
    def is_cut_off(self) -> bool:
        return self in (StopReason.MAX_STEPS, StopReason.CONTEXT_LIMIT)


@dataclass(frozen=True)
class Prompt:
    rows: Rows  # arrays of shape [lanes, P, ...]
    ids: Int[np.ndarray, " P"]  # the first lane, as the family's authors write it
    shared: int = 0  # this many leading rows are the same whatever the text

    def __len__(self) -> int:
        return len(self.ids)

    def span(self, start: int, end: int) -> Rows:
        return jax.tree.map(lambda rows: rows[:, start:end], self.rows)


@dataclass(eq=False)
class Job:
    program: Program
    prompt: Prompt
    cursor: Cursor  # for one slot, before the first step
    at_limit: StopReason
    # The state after the first rows of the prompt, and how many they are, if the caller has one.
    head_start: tuple[Memory, int] | None = None
    timing: Timing = field(default_factory=Timing)
    blocks: list[Rows] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    steps: int = 0
    stop: Stop = Stop.RUNNING

    @property
    def limit(self) -> int:
        return int(self.cursor.limit[0])

    @property
    def is_done(self) -> bool:
        return self.stop != Stop.RUNNING

    @property
    def rows(self) -> Rows:
        """All that has been drawn, a stop token included."""
        if self.stop == Stop.NOT_FINITE:
            raise GenerationError(
                f"the model's output is NaN or infinite at step {self.steps}; check its weights"
            )
        return jax.tree.map(lambda *blocks: np.concatenate(blocks), *self.blocks)

    @property
    def stop_reason(self) -> StopReason:
        return self.at_limit if self.stop == Stop.LIMIT else StopReason[self.stop.name]
