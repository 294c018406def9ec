"""Error rates and means with bootstrap intervals.

Sentences and seeds are both resampled: one sentence is hard under every seed, and one seed can
colour every sentence. Two tallies of one shape get the same resamples, which pairs them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, UInt8

COUNTS = {"cer": ("char_edits", "chars"), "wer": ("word_edits", "words")}
RESAMPLES, LEVEL = 4_000, 0.95
WEIGHTS_AT_A_TIME = 2**20


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def percent(self, sign: str = "") -> str:
        value, low, high = (f"{100 * number:{sign}.2f}" for number in self)
        return f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Tally:
    """A rate or a mean is the sum of `totals` over the sum of `sizes`."""

    totals: Float[np.ndarray, "seeds sentences"]
    sizes: Float[np.ndarray, "seeds sentences"]

    @classmethod
    def of(cls, runs: Sequence[Mapping[str, Any]], metric: str, averaging: str) -> Self:
        def table(key: str) -> Float[np.ndarray, "seeds sentences"]:
            values = [[own["metrics"].get(key) for own in run["utterances"]] for run in runs]
            return np.array(values, float)

        if metric not in COUNTS:  # the mean of the utterances that have a value
            return cls(np.nan_to_num(values := table(metric)), np.isfinite(values).astype(float))
        if averaging == "mean":
            return cls(table(metric), np.minimum(table("chars"), 1))
        return cls(*map(table, COUNTS[metric]))

    @property
    def rate(self) -> float:
        return float(self.totals.sum() / max(self.sizes.sum(), 1))

    @property
    def sentences(self) -> int:
        return self.totals.shape[1]

    @cached_property
    def resampled(self) -> Float[np.ndarray, " resamples"]:
        """NaN for a resample that holds nothing to measure."""
        seeds, sentences = (_weights(*own) for own in enumerate(self.totals.shape))
        tables, sums = np.stack([self.totals, self.sizes]), []
        for block in _blocks(max(self.totals.shape)):
            sums.append((tables @ sentences[block].T.astype(float) * seeds[block].T).sum(axis=1))
        totals, sizes = np.hstack(sums)
        return totals / np.where(sizes > 0, sizes, np.nan)


def estimate(tally: Tally) -> Estimate:
    return _interval(tally.rate, tally.resampled)


def difference(tally: Tally, baseline: Tally) -> Estimate:
    """`tally` less `baseline`, on the same sentences."""
    return _interval(tally.rate - baseline.rate, tally.resampled - baseline.resampled)


def _interval(value: float, samples: Float[np.ndarray, " resamples"]) -> Estimate:
    if not len(samples := samples[~np.isnan(samples)]):
        return Estimate(value, value, value)
    low, high = np.quantile(samples, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).round(12) + 0.0
    return Estimate(value, float(low), float(high))


def _blocks(count: int) -> list[slice]:
    size = max(WEIGHTS_AT_A_TIME // count, 1)
    return [slice(at, min(at + size, RESAMPLES)) for at in range(0, RESAMPLES, size)]


@lru_cache(4)
def _weights(axis: int, count: int) -> UInt8[np.ndarray, "resamples count"]:
    """How often each resample draws each seed or sentence."""
    rng, weights = np.random.default_rng(axis), np.empty((RESAMPLES, count), np.uint8)
    for block in _blocks(count):
        weights[block] = rng.multinomial(count, np.full(count, 1 / count), len(weights[block]))
    return weights
