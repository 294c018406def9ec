"""Error rates with bootstrap intervals.

Sentences and seeds are both resampled: one sentence is hard under every seed, and one seed can
colour every sentence. Two tallies of one shape get the same resamples, which pairs them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Float

Metric = Literal["cer", "wer"]

COUNTS = {"cer": ("char_edits", "chars"), "wer": ("word_edits", "words")}
RESAMPLES, LEVEL = 4_000, 0.95


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def percent(self, sign: str = "") -> str:
        value, low, high = (f"{100 * number:{sign}.2f}" for number in self)
        return f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Tally:
    """A rate is the sum of `errors` over the sum of `sizes`."""

    errors: Float[np.ndarray, "seeds sentences"]
    sizes: Float[np.ndarray, "seeds sentences"]

    @classmethod
    def of(cls, runs: Sequence[Mapping[str, Any]], metric: Metric, averaging: str) -> Self:
        def table(key: str) -> Float[np.ndarray, "seeds sentences"]:
            return np.array([[u["metrics"][key] for u in run["utterances"]] for run in runs], float)

        if averaging == "mean":
            return cls(table(metric), np.minimum(table("chars"), 1))
        return cls(*map(table, COUNTS[metric]))

    @property
    def rate(self) -> float:
        return float(self.errors.sum() / max(self.sizes.sum(), 1))

    def resampled(self) -> Float[np.ndarray, " resamples"]:
        seeds, sentences = (
            np.random.default_rng(axis).multinomial(count, np.full(count, 1 / count), RESAMPLES)
            for axis, count in enumerate(self.errors.shape)
        )
        errors, sizes = (((seeds @ t) * sentences).sum(axis=1) for t in (self.errors, self.sizes))
        return errors / np.maximum(sizes, 1)


def estimate(tally: Tally) -> Estimate:
    return _interval(tally.rate, tally.resampled())


def difference(tally: Tally, baseline: Tally) -> Estimate:
    """`tally` less `baseline`, on the same sentences. Negative is better."""
    return _interval(tally.rate - baseline.rate, tally.resampled() - baseline.resampled())


def _interval(value: float, samples: Float[np.ndarray, " resamples"]) -> Estimate:
    low, high = np.quantile(samples, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).round(12) + 0.0
    return Estimate(value, float(low), float(high))
