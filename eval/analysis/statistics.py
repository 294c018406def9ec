"""Intervals and paired tests. The sentence is the only unit, and its seeds are summed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy import special

from eval.records import Run
from eval.scoring.protocols import UNITS

RESAMPLES, ALPHA, POWER = 4_000, 0.05, 0.8
FEWEST_SENTENCES = 6  # the signs of five agree by chance once in 16 times
DRAWS_AT_A_TIME = 2**20


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def percent(self, sign: str = "") -> str:
        value, low, high = (f"{100 * number:{sign}.2f}" for number in self)
        return f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Tally:
    """A rate or a mean, which is the sum of `totals` over the sum of `sizes`."""

    totals: Float[np.ndarray, " sentences"]
    sizes: Float[np.ndarray, " sentences"]
    # For a rate of errors, what one wrong word adds to a take's rate, and to the whole rate.
    error_in_take: float = 0.0
    error_in_all: float = 0.0

    @classmethod
    def of(cls, runs: Sequence[Run], metric: str, averaging: str) -> Self:
        def table(name: str) -> Float[np.ndarray, "seeds sentences"]:
            values = [[take.metrics.get(name) for take in run.utterances] for run in runs]
            return np.array(values, float)

        values = table(metric)
        is_measured = table("chars") > 0 if metric in UNITS else np.isfinite(values)
        totals, sizes = np.where(is_measured, values, 0), is_measured.astype(float)
        if metric in UNITS and averaging == "pooled":
            totals, sizes = table(f"{UNITS[metric]}_edits"), table(f"{UNITS[metric]}s")
        if metric not in (*UNITS, "flagged"):
            return cls(totals.sum(axis=0), sizes.sum(axis=0))
        takes = max(is_measured.sum(), 1)
        chances = max(table("words").sum(), 1) if metric in UNITS else takes
        return cls(totals.sum(axis=0), sizes.sum(axis=0), takes / chances, 1 / chances)

    @property
    def rate(self) -> float:
        return float(self.totals.sum() / max(self.sizes.sum(), 1))

    @property
    def sentence_rates(self) -> Float[np.ndarray, " sentences"]:
        return self.totals / np.maximum(self.sizes, 1)

    @property
    def unseen_rates(self) -> tuple[float, float]:
        """The lowest and the highest rate to allow for in a sentence that was not drawn."""
        seen = self.sentence_rates[self.sizes > 0]
        lowest, highest = seen.min(initial=self.rate), seen.max(initial=self.rate)
        if not self.error_in_take:
            return lowest, highest
        one_fewer = max(self.rate - self.error_in_take, 0)
        one_more = min(self.rate + self.error_in_take, 1)
        return min(lowest, one_fewer), max(highest, one_more)


def estimates(tallies: Sequence[Tally]) -> list[Estimate]:
    """Each tally's rate with a 95% interval, from a Bayesian bootstrap of the sentences.

    A few sentences often miss a rare error, so each end allows for one more, unseen sentence.
    """
    totals = np.stack([tally.totals for tally in tallies], axis=1)
    sizes = np.stack([tally.sizes for tally in tallies], axis=1)
    unseen_rates = np.array([tally.unseen_rates for tally in tallies]).T[:, None]
    usual_size = np.maximum(sizes.sum(axis=0), 1) / np.maximum((sizes > 0).sum(axis=0), 1)
    rng, blocks = np.random.default_rng(0), []
    for count in _block_sizes(len(totals)):
        weights = rng.standard_exponential((count, len(totals)))
        unseen_size = rng.standard_exponential((count, 1)) * usual_size
        total = weights @ totals + unseen_size * unseen_rates
        blocks.append(total / (weights @ sizes + unseen_size))
    with_lowest, with_highest = np.concatenate(blocks, axis=1)
    lows = np.quantile(with_lowest, ALPHA / 2, axis=0).round(12).tolist()
    highs = np.quantile(with_highest, 1 - ALPHA / 2, axis=0).round(12).tolist()
    rates = [tally.rate for tally in tallies]
    return [
        Estimate(rate, min(low, rate), max(high, rate))
        for rate, low, high in zip(rates, lows, highs, strict=True)
    ]


@dataclass(frozen=True)
class Difference:
    """A second rate less a first, on the same sentences."""

    value: float
    low: float  # the interval leaves out zero only if the difference is significant
    high: float
    p_value: float  # adjusted for the comparisons that were made together
    detectable: float | None  # the least that would usually be found; None if none could be

    @property
    def is_significant(self) -> bool:
        return self.p_value < ALPHA

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.low, self.high)


class HasDifferences:
    """The views of something's `differences`, which are by metric."""

    differences: dict[str, Difference]

    @property
    def changes(self) -> dict[str, Estimate]:
        return {name: difference.estimate for name, difference in self.differences.items()}

    @property
    def p_values(self) -> dict[str, float]:
        return {name: difference.p_value for name, difference in self.differences.items()}

    @property
    def cer_change(self) -> Estimate | None:
        return self.changes.get("cer")

    @property
    def wer_change(self) -> Estimate | None:
        return self.changes.get("wer")


def differences(pairs: Sequence[tuple[Tally, Tally]]) -> list[Difference | None]:
    """Test all the pairs together. One that has no measured sentence in common gives None.

    If two cells are equal, each sentence's difference is as likely to have the other sign. So the
    signs are flipped at random, and each pair is held against the most extreme pair of each draw.
    """
    if not pairs:
        return []
    weights = np.array([np.minimum(first.sizes, second.sizes) for first, second in pairs])
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
    gaps = np.array([second.sentence_rates - first.sentence_rates for first, second in pairs])
    shares = weights * gaps
    standardised = shares / np.maximum(np.linalg.norm(shares, axis=1, keepdims=True), 1e-300)
    rng, blocks = np.random.default_rng(0), []
    for count in _block_sizes(max(shares.shape)):
        signs = rng.choice([-1.0, 1.0], (count, shares.shape[1]))
        blocks.append(np.abs(signs @ standardised.T).max(axis=1))
    extremes = np.concatenate(blocks)

    results: list[Difference | None] = []
    for pair, weight, gap, terms in zip(pairs, weights, gaps, standardised, strict=True):
        # A tie counts as half. With rare errors ties are common, and would halve the power.
        excess = (extremes - abs(terms.sum())).round(9)
        p_value = (1 + np.sum(excess > 0) + np.sum(excess == 0) / 2) / (1 + RESAMPLES)
        one_error = max(tally.error_in_all for tally in pair)
        is_paired = weight.any()
        results.append(
            _difference(weight, gap, p_value, one_error, len(pairs)) if is_paired else None
        )
    return results


def _difference(
    weights: Float[np.ndarray, " sentences"],
    gaps: Float[np.ndarray, " sentences"],
    p_by_flips: float,
    one_error: float,
    comparisons: int,
) -> Difference:
    """The paired t interval, made to agree with the test by flips."""
    value, sentences = float(weights @ gaps), int(np.count_nonzero(weights))
    freedom = max(sentences - 1, 1)
    standard_error = np.linalg.norm(weights * (gaps - value)) * math.sqrt(sentences / freedom)
    p_by_t = 2 * special.stdtr(freedom, -abs(value) / max(standard_error, 1e-100))
    least_p = 2.0 ** (1 - sentences)  # the chance that all the signs agree
    p_value = float(min(max(p_by_flips, p_by_t, least_p), 1))

    detectable = None
    if sentences >= FEWEST_SENTENCES:
        # More errors bring more variance, so this solves d = q * sqrt(se**2 + d * one_error).
        q = special.stdtrit(freedom, [1 - ALPHA / 2 / comparisons, POWER]).sum()
        half = q**2 * one_error / 2
        detectable = float(half + math.hypot(half, q * standard_error))

    if p_value >= ALPHA:  # equal transcripts of a few sentences do not show that cells are equal
        standard_error = max(standard_error, one_error)
    margin = float(special.stdtrit(freedom, 1 - ALPHA / 2) * standard_error)
    low, high = round(value - margin, 12) + 0.0, round(value + margin, 12) + 0.0
    if p_value >= ALPHA:
        low, high = min(low, 0.0), max(high, 0.0)
    return Difference(value, low, high, p_value, detectable)


def _block_sizes(draws_per_resample: int) -> Iterator[int]:
    size = max(DRAWS_AT_A_TIME // draws_per_resample, 1)
    return (min(size, RESAMPLES - start) for start in range(0, RESAMPLES, size))
