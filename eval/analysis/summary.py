"""An evaluation's cells, and what they say about the best setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from audex_jax.metrics import ERROR_RATES, direction_of
from eval.analysis.cells import Cell, differences_from, summarise
from eval.analysis.statistics import FEWEST_SENTENCES, Difference
from eval.records import Evaluation

PERCENTAGES = (*ERROR_RATES, "flagged")
NAMES_LISTED = 4
FLATTERED = "Being chosen flatters the leader's own figure, so confirm it on other sentences."


def symbol_of(metric: str) -> str:
    return metric.upper() if metric in (*ERROR_RATES, "mos") else metric


def p_in_words(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def sensitivity_in_words(metric: str, difference: Difference) -> str:
    """How large a difference would have had to be for the data to show it."""
    if difference.detectable is None:
        return f"With fewer than {FEWEST_SENTENCES} sentences, no difference could have been shown."
    factor, unit = (100, " points") if metric in PERCENTAGES else (1, "")
    rounded = float(f"{factor * difference.detectable:.2g}")
    amount = f"{rounded:g}{unit}"
    return f"A difference of about {amount} would usually have been shown."


@dataclass(frozen=True)
class Verdict:
    metric: str
    leader: Cell
    margins: dict[Cell, Difference]  # each other cell less the leader
    rivals: list[Cell]  # the cells that the data cannot tell from the leader

    @property
    def is_decisive(self) -> bool:
        return not self.rivals

    def __str__(self) -> str:
        metric, sign = direction_of(self.metric)
        if not self.margins:
            return f"The data cannot tell which is best: no two cells have {metric}."
        value = self.leader.metrics[metric].value
        figure = symbol_of(metric) + (f" {value:.2%}" if metric in PERCENTAGES else f" {value:.4g}")
        leader = f"{self.leader.label} ({figure})"
        most, side = ("Highest", "above") if sign > 0 else ("Lowest", "below")
        if self.is_decisive:
            p_value = p_in_words(max(margin.p_value for margin in self.margins.values()))
            return f"Best: {leader}, {side} every other cell ({p_value}). {FLATTERED}"

        closest = min(self.margins.values(), key=lambda margin: abs(margin.value))
        sensitivity = sensitivity_in_words(metric, closest)
        tied = [cell for cell, margin in self.margins.items() if abs(margin.value) < 1e-12]
        if tied:
            doubt = f"These tie at {figure}: {_listed([self.leader, *tied])}. {sensitivity}"
        else:
            rivals = _listed(self.rivals)
            doubt = f"{most}: {leader}, but not clearly {side} {rivals}. {sensitivity} {FLATTERED}"
        return f"The data cannot tell which is best. {doubt}"


def _listed(cells: Sequence[Cell]) -> str:
    labels = [cell.label for cell in cells[:NAMES_LISTED]]
    if len(cells) > NAMES_LISTED:
        labels.append(f"and {len(cells) - NAMES_LISTED} more")
    return "; ".join(labels)


def verdict_on(cells: Sequence[Cell], rank_by: str) -> Verdict:
    """Which cell leads, and whether it beats every other. A tie goes to the baseline."""
    metric, sign = direction_of(rank_by)
    ranked = [cell for cell in cells if metric in cell.metrics]
    if not ranked:
        return Verdict(rank_by, cells[0], {}, list(cells))
    leader = max(ranked, key=lambda cell: (sign * cell.metrics[metric].value, cell.is_baseline))
    margins = differences_from(leader, ranked, metric)
    beaten = {cell for cell, gap in margins.items() if gap.is_significant and sign * gap.value < 0}
    contenders = ranked if len(ranked) > 1 else cells  # a lone figure beats nothing
    rivals = [cell for cell in contenders if cell is not leader and cell not in beaten]
    return Verdict(rank_by, leader, margins, rivals)


class Summary:
    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self.metrics = evaluation.metrics
        self.cells = summarise(evaluation)
        self.axes = list(dict.fromkeys(axis for cell in self.cells for axis in cell.coordinates))

    @property
    def baseline(self) -> Cell:
        """The cell that the others are compared with."""
        return self.cells[self.evaluation.baseline]

    @cached_property
    def verdict(self) -> Verdict:
        return verdict_on(self.cells, self.evaluation.criteria.rank_by)

    @property
    def best(self) -> Cell | None:
        """The cell that beats all others, or None if the data cannot tell."""
        return self.verdict.leader if self.verdict.is_decisive else None
