"""An evaluation's cells, and what they say about the best setting."""

from functools import cached_property

from eval.analysis.cells import Cell, summarise_cells
from eval.analysis.verdict import Verdict, reach_verdict
from eval.records import Evaluation


class Summary:
    """An evaluation with the statistics that follow from it. Every report is made from one."""

    def __init__(self, evaluation: Evaluation, cells: list[Cell] | None = None) -> None:
        """Give the evaluation's `cells` if they are at hand, since they are slow to compute."""
        self.evaluation = evaluation
        self.metrics = evaluation.metrics
        self.cells = summarise_cells(evaluation) if cells is None else cells
        self.axes = list(dict.fromkeys(axis for cell in self.cells for axis in cell.coordinates))

    @property
    def baseline(self) -> Cell:
        """The cell that the others are compared with."""
        return self.cells[self.evaluation.baseline]

    @cached_property
    def verdict(self) -> Verdict:
        """Which cell leads in the metric `rank_by`, and whether it beats every other."""
        return reach_verdict(self.cells, self.evaluation.criteria.rank_by)

    @property
    def best(self) -> Cell | None:
        """The cell that beats all others, or None if the data cannot tell."""
        return self.verdict.leader if self.verdict.is_decisive else None
