"""Paired differences between two chosen cells, or between two evaluations."""

from dataclasses import dataclass, field, replace
from operator import attrgetter

from audex_jax.common.errors import InputError
from audex_jax.metrics import ERROR_RATES
from eval.analysis.cells import Cell, CellLike, differences_from, index_of
from eval.analysis.statistics import Difference, HasDifferences, Tally, differences
from eval.analysis.summary import PERCENTAGES, Summary, p_in_words, sensitivity_in_words, symbol_of
from eval.records import Run
from eval.scoring.protocols import protocol_named


@dataclass(frozen=True, repr=False)
class CellDifference(Difference):
    """The `second` cell less the `first`, in one `metric`."""

    first: Cell
    second: Cell
    metric: str

    def __repr__(self) -> str:
        amount = "{:+.4g} [{:+.4g}, {:+.4g}]".format(*self.estimate)
        if self.metric in PERCENTAGES:
            amount = f"{self.estimate.percent('+')} points"
        subject = f"{symbol_of(self.metric)} of {self.second.label} less {self.first.label}"
        finding = f"{subject}: {amount}, {p_in_words(self.p_value)}."
        if self.is_significant:
            return finding
        return f"{finding} The data cannot tell. {sensitivity_in_words(self.metric, self)}"


def compare_cells(
    summary: Summary, first: CellLike, second: CellLike, metric: str
) -> CellDifference:
    cells = summary.cells
    first_cell, second_cell = (cells[index_of(cells, wanted)] for wanted in (first, second))
    if first_cell is second_cell:
        raise InputError(f"first and second are the same cell, {first_cell.label}")
    if metric not in summary.metrics:
        raise InputError(
            f"metric should be one of {', '.join(summary.metrics)}, not {metric!r:.40}"
        )
    difference = differences_from(first_cell, cells, metric).get(second_cell)
    if difference is None:
        raise InputError(f"no sentence has {metric} in both cells")
    return CellDifference(**vars(difference), first=first_cell, second=second_cell, metric=metric)


@dataclass(frozen=True)
class CellPair(HasDifferences):
    """A cell of each of two evaluations. The differences are the second less the first."""

    first: Cell
    second: Cell
    differences: dict[str, Difference] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        if not self.differences["cer"].is_significant:
            return "cannot tell"
        return "second is worse" if self.differences["cer"].value > 0 else "second is better"


def shared_metrics(first: Summary, second: Summary) -> dict[str, str]:
    """From the first's name of each metric that both have, to the second's name for it."""
    names, others = {name: name for name in ERROR_RATES}, second.evaluation.measures
    for name, measure in first.evaluation.measures.items():
        same = [other for other in others if others[other].identity == measure.identity]
        if same:
            names[name] = name if name in same else same[0]
    return names


def compare_evaluations(first: Summary, second: Summary) -> list[CellPair]:
    _check_comparable(first, second)
    pairs = _paired_cells(first, second)
    averaging = protocol_named(first.evaluation.protocol).averaging
    runs = [(_runs_beside(p.first, p.second), _runs_beside(p.second, p.first)) for p in pairs]
    for name, second_name in shared_metrics(first, second).items():
        tallies = [
            (Tally.of(a, name, averaging), Tally.of(b, second_name, averaging)) for a, b in runs
        ]
        for pair, difference in zip(pairs, differences(tallies), strict=True):
            if difference:
                pair.differences[name] = difference
    if "cer" not in pairs[0].differences:
        raise InputError("the protocol leaves nothing of any sentence to compare")
    return pairs


def _check_comparable(first: Summary, second: Summary) -> None:
    if sorted(_texts(first.baseline)) != sorted(_texts(second.baseline)):
        raise InputError("the two evaluations are of different sentences, so they cannot be paired")
    one, other = first.evaluation, second.evaluation
    if (one.judge.identity, one.set.language) != (other.judge.identity, other.set.language):
        raise InputError(
            f"the judges differ, or are not known to be the same: {one.judge.name} "
            f"({one.set.language}) and {other.judge.name} ({other.set.language}); "
            "rescore both with one judge, and if that is a function, give it a revision"
        )
    if one.protocol != other.protocol:
        raise InputError(f"the protocols differ: {one.protocol} and {other.protocol}")


def _texts(cell: Cell) -> list[str]:
    return [utterance.text for utterance in cell.runs[0].utterances]


def _runs_beside(cell: Cell, other: Cell) -> list[Run]:
    """As many of the cell's runs as `other` has, with their sentences in an order that both share.

    Against more seeds than its own, a cell with rare errors would too often be found better.
    """
    other_seeds = {run.seed for run in other.runs}
    runs = sorted(cell.runs, key=lambda run: run.seed not in other_seeds)[: len(other.runs)]
    return [replace(run, utterances=sorted(run.utterances, key=attrgetter("text"))) for run in runs]


def _paired_cells(first: Summary, second: Summary) -> list[CellPair]:
    """Cells pair by their settings or labels. A lone cell pairs with all, and else baselines do."""
    every = [(one, other) for one in first.cells for other in second.cells]
    if len(first.cells) > 1 and len(second.cells) > 1:
        equal = [(a, b) for a, b in every if (a.settings, a.variants) == (b.settings, b.variants)]
        alike = [(a, b) for a, b in every if a.label == b.label]
        every = max(equal, alike, key=len) or [(first.baseline, second.baseline)]
    return [CellPair(one, other) for one, other in every]
