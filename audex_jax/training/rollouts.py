"""Rollouts: groups of takes from the policy that is being trained, with their rewards."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from audex_jax.api.tts import TTS
from audex_jax.common.errors import TrainingError
from audex_jax.metrics import ERROR_RATES
from audex_jax.options.schema import Options
from audex_jax.scoring.examples import Example
from audex_jax.synthesis.scorers import Scorer, Term
from audex_jax.synthesis.speech import Speech
from audex_jax.synthesis.takes import longest_seconds
from audex_jax.training.generation import generate_takes, measure_across_hosts
from audex_jax.training.losses import are_equal
from audex_jax.training.rows import TrainingRow

FAILURES = {"silent", "cut_off"}  # the flags of a take that gets the lowest reward
DEFAULT_LOWEST_REWARD = -1.0  # an error rate of 100%

log = logging.getLogger(__name__)


class RolloutGroup(NamedTuple):
    """The takes of one prompt, as examples to learn from, and their rewards."""

    examples: list[Example | None]  # None for a take that gave NaN, and so has no steps
    rewards: Float[np.ndarray, " group"]  # NaN for a take that the reward could not score


class RewardedTakes(NamedTuple):
    """Takes, the reward of each, and the metrics of them all."""

    takes: list[Speech | None]  # None for one that gave NaN
    scores: Float[np.ndarray, "takes terms"]  # of each term of the reward, before its weight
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
        self._terms: tuple[Term, ...] = ()
        self._warnings: set[str] = set()

    def check_prompt(self, row: TrainingRow) -> None:
        """Raise an `InputError` if the row cannot be spoken."""
        self.tts.request(row.text, **self._options_for(row))

    def scorers_for(self, row: TrainingRow) -> list[Scorer]:
        """The scorer of each term of the reward."""
        return [term.scorer for term in self._terms_for(row)]

    def groups(
        self,
        policy: TTS,
        rows: Sequence[TrainingRow],
        group_size: int,
        seed_and_step: tuple[int, int],
        previous_lowest_reward: float | None,
    ) -> tuple[list[RolloutGroup], RewardedTakes]:
        """Sample and reward a group of takes for each row. Returns the groups and all the takes."""
        take_rows = [row for row in rows for _ in range(group_size)]
        seed_sequence = np.random.SeedSequence(seed_and_step)
        seeds = seed_sequence.generate_state(len(take_rows), np.uint64).tolist()
        rewarded = self.sample_takes(policy, take_rows, seeds, previous_lowest_reward)
        if all(take is None for take in rewarded.takes):
            _, step = seed_and_step
            raise TrainingError(f"the model's output is NaN or infinite at step {step + 1}")

        examples = [
            self._build_example(row, take, seed)
            for row, take, seed in zip(take_rows, rewarded.takes, seeds, strict=True)
        ]
        groups = []
        for start in range(0, len(examples), group_size):
            end = start + group_size
            groups.append(RolloutGroup(examples[start:end], rewarded.rewards[start:end]))
        return groups, rewarded

    def sample_takes(
        self,
        policy: TTS,
        rows: Sequence[TrainingRow],
        seeds: Sequence[int],
        previous_lowest_reward: float | None = None,
    ) -> RewardedTakes:
        """Sample and reward one take of each row, with the seed at the same index."""
        terms = self._terms_for(rows[0])
        needs_logprobs = any(term.scorer.needs_logprobs for term in terms)
        requests = [
            self._options_for(row) | {"logprobs": needs_logprobs, "text": row.text, "seed": seed}
            for row, seed in zip(rows, seeds, strict=True)
        ]
        takes = generate_takes(policy, requests)
        has_failed = np.array([_has_failed(take) for take in takes])

        def score(index: int) -> list[float | None]:
            take = takes[index]
            if take is None or has_failed[index]:
                return [None] * len(terms)
            return [scorer.score(take) for scorer in self.scorers_for(rows[index])]

        scores = measure_across_hosts(score, len(takes), width=len(terms))
        totals = scores @ [term.weight for term in terms]  # NaN if any term is
        lowest_reward = self._choose_lowest_reward(totals, previous_lowest_reward)
        rewards = np.where(has_failed, lowest_reward, np.maximum(totals, lowest_reward))
        self._warn_if_useless(has_failed, totals)

        durations = [0 if take is None else take.seconds for take in takes]
        metrics = {
            **_mean_as("reward", rewards),
            "lowest_reward": float(lowest_reward),
            "failed": float(has_failed.mean()),
            "unscored": float(np.isnan(rewards).mean()),
            "seconds": float(np.mean(durations)),
        }
        if isinstance(self.reward, Mapping):
            for name, term_scores in zip(_distinct_names(terms), scores.T, strict=True):
                metrics |= _mean_as(f"reward/{name}", term_scores)
        return RewardedTakes(takes, scores, rewards, metrics)

    def _warn_if_useless(
        self, has_failed: Bool[np.ndarray, " takes"], totals: Float[np.ndarray, " takes"]
    ) -> None:
        if not np.isnan(totals).all():
            return
        if has_failed.all():
            message = "Every take was silent or cut off, so none is better; check max_steps"
        else:
            message = "The reward was None or NaN for every take, so none is better"
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)

    def _choose_lowest_reward(
        self, totals: Float[np.ndarray, " takes"], previous: float | None
    ) -> float:
        """The reward of a failed take, given the rewards of the others and the last step's."""
        if self.lowest_reward is not None:
            return self.lowest_reward
        if isinstance(self.reward, str) and self.reward in ERROR_RATES:
            return DEFAULT_LOWEST_REWARD
        known = totals[~np.isnan(totals)]
        if len(known) == 0:
            return DEFAULT_LOWEST_REWARD if previous is None else previous
        # A reward of unknown range has no least value, so a failure goes below all the others.
        margin = 1 if are_equal(known) else known.std()
        return float(known.min() - margin)

    def _build_example(self, row: TrainingRow, take: Speech | None, seed: int) -> Example | None:
        if take is None:
            return None
        options = self._options_for(row) | {"seed": seed}
        return self.tts.examples(row.text, take, **options)[0]

    def _options_for(self, row: TrainingRow) -> Options:
        """The options of a row's takes, which end where they would be flagged as running on."""
        options = self.options | row.resolve_voice(self.options, self.tts)
        if not options["max_steps_per_char"]:  # which is the user's own bound
            by_text = math.ceil(longest_seconds(row.text) * self.tts.steps_per_second)
            options["max_steps"] = min(options["max_steps"], max(by_text, options["min_steps"]))
        return options

    def _terms_for(self, row: TrainingRow) -> tuple[Term, ...]:
        """The terms of a row's reward. Rows share them, unless one compares with their voices."""
        if not self._terms or _includes_similarity(self.reward):
            scorer = self.tts.scorer(self.reward, judge=self.judge, **self._options_for(row))
            self._terms = scorer.terms or (Term(scorer, 1.0),)
        return self._terms


def _has_failed(take: Speech | None) -> bool:
    return take is None or not FAILURES.isdisjoint(take.flags)


def _mean_as(name: str, values: Float[np.ndarray, " takes"]) -> dict[str, float]:
    """The mean of those `values` that are numbers, under `name`, or nothing if none is."""
    known = values[~np.isnan(values)]
    return {name: float(known.mean())} if len(known) else {}


def _distinct_names(terms: Sequence[Term]) -> list[str]:
    """The name of each term, with its place in the mix if another has that name too."""
    names = [term.scorer.name for term in terms]
    return [
        name if names.count(name) == 1 else f"{name}_{number}"
        for number, name in enumerate(names, 1)
    ]


def _includes_similarity(reward: Any) -> bool:
    terms = list(reward) if isinstance(reward, Mapping) else [reward]
    return any(isinstance(term, str) and "similarity" in term for term in terms)
