"""Rollouts: groups of takes from the policy that is being trained, with their rewards."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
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
from audex_jax.training.generation import generate_takes, measure_across_hosts
from audex_jax.training.rows import TrainingRow

FAILURES = {"silent", "cut_off"}  # the flags of a take that gets the lowest reward
DEFAULT_LOWEST_REWARD = -1.0  # an error rate of 100%

log = logging.getLogger(__name__)


class RolloutGroup(NamedTuple):
    """The takes of one prompt, as examples to learn from, and their rewards."""

    examples: list[Example | None]  # None for a take that gave NaN, and so has no steps
    rewards: Float[np.ndarray, " group"]


class RewardedTakes(NamedTuple):
    """Takes, the reward of each, and the metrics of them all."""

    takes: list[Speech | None]  # None for one that gave NaN
    rewards: Float[np.ndarray, " takes"]
    metrics: dict[str, float]


class Rollouts:
    """Has a policy speak prompts, and rewards its takes.

    Args:
        tts: The model that training starts from. It builds the prompts and the scorers.
        reward: As for `posttrain`.
        judge: What transcribes the takes, if the reward needs that.
        options: Those of `speak`.
        lowest_reward: What a failed take gets, if the user said so.
    """

    def __init__(
        self, tts: TTS, reward: Any, judge: Any, options: Options, lowest_reward: float | None
    ) -> None:
        self.tts = tts
        self.reward = reward
        self.judge = judge
        self.options = options
        self.lowest_reward = lowest_reward
        self._scorer: Scorer | None = None
        self._has_warned = False

    def validate_and_digest(self, rows: Sequence[TrainingRow]) -> str:
        """Check that each row can be spoken and rewarded, and return a digest of their prompts."""
        digest = hashlib.sha256()
        for row in rows:
            with located(row.origin):
                request = self.tts.request(row.text, **self._options_for(row))
            digest.update(content_digest(request.first_prompt.rows).encode())
            self._scorer_for(row)  # raises if the reward needs a voice that the row lacks
        return digest.hexdigest()[:16]

    def groups(
        self,
        policy: TTS,
        rows: Sequence[TrainingRow],
        group_size: int,
        seed_and_step: tuple[int, int],
        previous_lowest_reward: float | None,
    ) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Sample and reward a group of takes for each row. Returns the groups and their metrics."""
        take_rows = [row for row in rows for _ in range(group_size)]
        seed_sequence = np.random.SeedSequence(seed_and_step)
        seeds = seed_sequence.generate_state(len(take_rows), np.uint64).tolist()
        takes, rewards, metrics = self.sample_takes(
            policy, take_rows, seeds, previous_lowest_reward
        )
        if all(take is None for take in takes):
            _, step = seed_and_step
            raise TrainingError(f"the model's output is NaN or infinite at step {step + 1}")

        examples = [
            self._build_example(row, take, seed)
            for row, take, seed in zip(take_rows, takes, seeds, strict=True)
        ]
        groups = []
        for start in range(0, len(takes), group_size):
            end = start + group_size
            groups.append(RolloutGroup(examples[start:end], rewards[start:end]))
        return groups, metrics

    def sample_takes(
        self,
        policy: TTS,
        rows: Sequence[TrainingRow],
        seeds: Sequence[int],
        previous_lowest_reward: float | None = None,
    ) -> RewardedTakes:
        """Sample and reward one take of each row, with the seed at the same index."""
        needs_logprobs = self._scorer_for(rows[0]).needs_logprobs
        requests = [
            self._options_for(row) | {"logprobs": needs_logprobs, "text": row.text, "seed": seed}
            for row, seed in zip(rows, seeds, strict=True)
        ]
        takes = generate_takes(policy, requests)

        scores = measure_across_hosts(lambda i: self._score(rows[i], takes[i]), len(takes))
        has_failed = np.isnan(scores)
        if has_failed.all() and not self._has_warned:
            self._has_warned = True
            log.warning("Every take was silent or cut off, so none is better; check max_steps")
        lowest_reward = self._choose_lowest_reward(scores[~has_failed], previous_lowest_reward)
        rewards = np.where(has_failed, lowest_reward, np.maximum(scores, lowest_reward))

        durations = [0 if take is None else take.seconds for take in takes]
        metrics = {
            "reward": float(rewards.mean()),
            "lowest_reward": float(lowest_reward),
            "failed": float(has_failed.mean()),
            "seconds": float(np.mean(durations)),
        }
        return RewardedTakes(takes, rewards, metrics)

    def _score(self, row: TrainingRow, take: Speech | None) -> float | None:
        """A take's reward, or None if it failed."""
        if take is None or FAILURES.intersection(take.flags):
            return None
        return self._scorer_for(row).score(take)

    def _choose_lowest_reward(
        self, valid_scores: Float[np.ndarray, " takes"], previous: float | None
    ) -> float:
        """The reward of a failed take, given the scores of the others and the last step's."""
        if self.lowest_reward is not None:
            return self.lowest_reward
        if isinstance(self.reward, str) and self.reward in ERROR_RATES:
            return DEFAULT_LOWEST_REWARD
        if len(valid_scores) == 0:
            return DEFAULT_LOWEST_REWARD if previous is None else previous
        # A reward of unknown range has no least value, so a failure goes below all the others.
        margin = valid_scores.std() or 1
        return float(valid_scores.min() - margin)

    def _build_example(self, row: TrainingRow, take: Speech | None, seed: int) -> Example | None:
        if take is None:
            return None
        options = self._options_for(row) | {"seed": seed}
        return self.tts.examples(row.text, take, **options)[0]

    def _options_for(self, row: TrainingRow) -> Options:
        return self.options | row.resolve_voice(self.options, self.tts)

    def _scorer_for(self, row: TrainingRow) -> Scorer:
        """The scorer of a row's takes. Rows share one, unless it compares with the row's voice."""
        if self._scorer is None or _includes_similarity(self.reward):
            self._scorer = self.tts.scorer(self.reward, judge=self.judge, **self._options_for(row))
        return self._scorer


def _includes_similarity(reward: Any) -> bool:
    terms = list(reward) if isinstance(reward, Mapping) else [reward]
    return any(isinstance(term, str) and "similarity" in term for term in terms)
