"""Groups of takes from the model that is being trained, and their rewards."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from audex_jax.api.tts import TTS
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import TrainingError, located
from audex_jax.metrics import ERROR_RATES
from audex_jax.options.schema import Options
from audex_jax.scoring.examples import Example
from audex_jax.synthesis.scorers import Scorer
from audex_jax.synthesis.speech import Speech
from audex_jax.training.data import TrainingRow
from audex_jax.training.takes import measured, takes_of

FAILURES = {"silent", "cut_off"}

log = logging.getLogger(__name__)


class Group(NamedTuple):
    examples: list[Example | None]  # None for a take that gave NaN, and so has no steps
    rewards: Float[np.ndarray, " group"]


@dataclass
class Rollouts:
    tts: TTS
    reward: Any
    judge: Any
    options: Options  # of `speak`
    lowest_reward: float | None

    def __post_init__(self) -> None:
        self._shared: Scorer | None = None
        self._has_warned = False

    def checked_digest(self, rows: Sequence[TrainingRow]) -> str:
        """Of the prompts as the model sees them."""
        digest = hashlib.sha256()
        for row in rows:
            with located(row.origin):
                request = self.tts.request(row.text, **self._options_of(row))
            digest.update(content_digest(next(request.rounds())[0].prompt.rows).encode())
            self._scorer_of(row)
        return digest.hexdigest()[:16]

    def groups(
        self,
        tts: TTS,
        rows: Sequence[TrainingRow],
        size: int,
        entropy: Sequence[int],
        lowest: float | None,
    ) -> tuple[list[Group], dict[str, float]]:
        """`lowest` is what the step before gave a failed take."""
        seeds = np.random.SeedSequence(entropy).generate_state(len(rows) * size, np.uint64)
        repeated = [row for row in rows for _ in range(size)]
        takes, rewards, figures = self.rewarded(tts, repeated, seeds.tolist(), lowest)
        if not any(takes):
            raise TrainingError(f"the model's output is NaN or infinite at step {entropy[-1] + 1}")
        examples = [
            self._example(row, own, seed)
            for row, own, seed in zip(repeated, takes, seeds.tolist(), strict=True)
        ]
        spans = (slice(at, at + size) for at in range(0, len(takes), size))
        return [Group(examples[span], rewards[span]) for span in spans], figures

    def rewarded(
        self, tts: TTS, rows: Sequence[TrainingRow], seeds: Sequence[int], lowest: float | None
    ) -> tuple[list[Speech | None], Float[np.ndarray, " takes"], dict[str, float]]:
        more = {"logprobs": self._scorer_of(rows[0]).needs_logprobs}
        pairs = zip(rows, seeds, strict=True)
        requests = [
            self._options_of(row) | more | {"text": row.text, "seed": n} for row, n in pairs
        ]
        takes = takes_of(tts, requests)

        def reward_of(index: int) -> float | None:
            if not (take := takes[index]) or FAILURES.intersection(take.flags):
                return None
            return self._scorer_of(rows[index]).score(take)

        has_failed = np.isnan(rewards := measured(reward_of, len(takes)))
        lowest = self._lowest(rewards[~has_failed], lowest)
        if has_failed.all() and not self._has_warned:
            self._has_warned = True
            log.warning("Every take was silent or cut off, so none is better; check max_steps")
        rewards = np.where(has_failed, lowest, np.maximum(rewards, lowest))
        figures = {
            "reward": rewards.mean(),
            "lowest_reward": lowest,
            "failed": has_failed.mean(),
            "seconds": np.mean([own.seconds if own else 0 for own in takes]),
        }
        return takes, rewards, {name: float(value) for name, value in figures.items()}

    def _example(self, row: TrainingRow, take: Speech | None, seed: int) -> Example | None:
        options = self._options_of(row) | {"seed": seed}
        return self.tts.examples(row.text, take, **options)[0] if take else None

    def _lowest(self, sound: Float[np.ndarray, " takes"], before: float | None) -> float:
        """A reward of unknown range has no least value, so a failure goes below all the others."""
        if self.lowest_reward is not None:
            return self.lowest_reward
        if isinstance(self.reward, str) and self.reward in ERROR_RATES:
            return -1.0
        if not len(sound):
            return -1.0 if before is None else before
        return float(sound.min() - (sound.std() or 1))

    def _options_of(self, row: TrainingRow) -> Options:
        return self.options | row.voice_under(self.options, self.tts.family)

    def _scorer_of(self, row: TrainingRow) -> Scorer:
        """Similarity is to each row's own voice."""
        names = self.reward if isinstance(self.reward, Mapping) else [self.reward]
        if not self._shared or any("similarity" in own for own in names if isinstance(own, str)):
            self._shared = self.tts.scorer(self.reward, judge=self.judge, **self._options_of(row))
        return self._shared
