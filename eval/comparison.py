"""Paired differences between two evaluations of the same sentences."""

from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from eval.reports.scales import scales_of
from eval.results import Results, load_results
from eval.statistics import Estimate, Tally, difference
from eval.summary import Cell


@dataclass(frozen=True)
class Pair:
    """A cell of each evaluation. The changes are the second less the first."""

    first: Cell
    second: Cell
    changes: dict[str, Estimate]  # in each metric that both have

    @property
    def cer_change(self) -> Estimate:
        return self.changes["cer"]

    @property
    def wer_change(self) -> Estimate:
        return self.changes["wer"]

    @property
    def verdict(self) -> str:
        if self.first.tally.sentences < 2 or self.cer_change.low <= 0 <= self.cer_change.high:
            return "cannot tell"
        return "second is worse" if self.cer_change.low > 0 else "second is better"


class Comparison(list[Pair]):
    def __repr__(self) -> str:
        scales = scales_of([cell for pair in self for cell in (pair.first, pair.second)])
        scales = [own for own in scales if any(own.name in pair.changes for pair in self)]
        rows = [
            (
                " / ".join(dict.fromkeys((pair.first.label, pair.second.label))),
                *(f"{100 * cell.cer.value:.2f}" for cell in (pair.first, pair.second)),
                *(scale.text(pair.changes.get(scale.name), "+") for scale in scales),
                pair.verdict,
            )
            for pair in self
        ]
        changes = (f"{scale.symbol} change" for scale in scales)
        headers = ("setting", "first CER %", "second CER %", *changes, "")
        return tabulate(rows, headers, disable_numparse=True)


def difference_between(first: Results | StrPath, second: Results | StrPath) -> Comparison:
    """Cells pair by their settings or labels; a lone cell pairs with all, and else baselines do."""
    a, b = (side if isinstance(side, Results) else load_results(side) for side in (first, second))
    if _texts(a) != _texts(b):
        raise InputError("the two evaluations are of different sentences, so they cannot be paired")
    _check_equal("judges", a.record["judge"]["name"], b.record["judge"]["name"])
    _check_equal("protocols", a.record["protocol"], b.record["protocol"])

    def change(x: Cell, y: Cell, metric: str) -> Estimate:
        before, after = (Tally.of(_by_text(cell), metric, a.record["averaging"]) for cell in (x, y))
        return difference(after, before)

    makers = [side.record.get("metrics", {}) for side in (a, b)]
    alike = ["cer", "wer", *(name for name, own in makers[0].items() if makers[1].get(name) == own)]
    return Comparison(
        Pair(x, y, {n: change(x, y, n) for n in alike if n in x.metrics and n in y.metrics})
        for x, y in _pairs(a, b)
    )


def _check_equal(what: str, first: str, second: str) -> None:
    if first != second:
        raise InputError(f"the {what} differ: {first} and {second}")


def _texts(results: Results) -> list[str]:
    return sorted(utterance["text"] for utterance in results.runs[0]["utterances"])


def _by_text(cell: Cell) -> list[dict[str, Any]]:
    """The cell's runs with their utterances in an order that both sides share."""
    return [{"utterances": sorted(run["utterances"], key=lambda u: u["text"])} for run in cell.runs]


def _pairs(a: Results, b: Results) -> list[tuple[Cell, Cell]]:
    every = [(x, y) for x in a.cells for y in b.cells]
    if len(a.cells) == 1 or len(b.cells) == 1:
        return every
    equal = [(x, y) for x, y in every if (x.settings, x.variants) == (y.settings, y.variants)]
    alike = [(x, y) for x, y in every if x.label == y.label]
    return max(equal, alike, key=len) or [(a.baseline, b.baseline)]
