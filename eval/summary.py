"""Runs gathered into cells, and what the cells say about the best setting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from eval.statistics import Estimate, Metric, Tally, difference, estimate


@dataclass(frozen=True, eq=False, repr=False)
class Cell:
    """One setting over all its seeds. The changes are paired, against the baseline."""

    label: str
    settings: dict[str, Any]
    runs: list[dict[str, Any]]
    tally: Tally
    cer: Estimate
    wer: Estimate
    cer_change: Estimate | None
    wer_change: Estimate | None

    @property
    def utterances(self) -> list[dict[str, Any]]:
        return [utterance for run in self.runs for utterance in run["utterances"]]

    @property
    def flags(self) -> Counter[str]:
        return Counter(flag for utterance in self.utterances for flag in utterance["flags"])

    @property
    def discarded(self) -> int:
        """How many takes `retries` and `best_of` passed over."""
        takes = (take for utterance in self.utterances for take in utterance["takes"])
        return sum(not take["is_kept"] for take in takes)

    @property
    def similarity(self) -> float | None:
        metrics = (utterance["metrics"] for utterance in self.utterances)
        cosines = [m["similarity"] for m in metrics if m.get("similarity") is not None]
        return float(np.mean(cosines)) if cosines else None

    def __repr__(self) -> str:
        return f"Cell({self.label}: CER {self.cer.percent()})"


def varying(cells: Sequence[dict[str, Any]]) -> list[str]:
    """The options that differ between cells, guidance first."""
    names = sorted(cells[0], key=lambda name: name != "cfg_scale")
    return [name for name in names if len({cell[name] for cell in cells}) > 1]


def label_of(settings: dict[str, Any], names: Sequence[str]) -> str:
    pairs = (f"{name.removesuffix('_scale')} {settings[name]!r}" for name in names)
    return ", ".join(pair.removesuffix(".0") for pair in pairs) or "as given"


def gather(record: dict[str, Any]) -> list[Cell]:
    groups: dict[int, list[dict[str, Any]]] = {}
    for run in record["runs"]:
        groups.setdefault(run["cell"], []).append(run)
    settings = [
        {k: v for k, v in runs[0]["settings"].items() if k != "seed"} for runs in groups.values()
    ]
    names, baseline = varying(settings), groups[record["baseline"]]
    tally = partial(Tally.of, averaging=record["averaging"])

    def change(runs: list[dict[str, Any]], metric: Metric) -> Estimate | None:
        if runs is baseline:
            return None
        return difference(tally(runs, metric), tally(baseline, metric))

    def cell(own: dict[str, Any], runs: list[dict[str, Any]]) -> Cell:
        cer, wer = tally(runs, "cer"), tally(runs, "wer")
        changes = change(runs, "cer"), change(runs, "wer")
        return Cell(label_of(own, names), own, runs, cer, estimate(cer), estimate(wer), *changes)

    return list(map(cell, settings, groups.values()))


@dataclass(frozen=True)
class Verdict:
    lowest: Cell
    rivals: list[Cell]  # the cells that the data cannot tell from the lowest

    @property
    def is_decisive(self) -> bool:
        return not self.rivals

    def __str__(self) -> str:
        lowest = f"{self.lowest.label} (CER {self.lowest.cer.value:.2%})"
        if self.is_decisive:
            return f"Best: {lowest}, lower than every other cell by a paired 95% interval."
        rivals = "; ".join(cell.label for cell in self.rivals[:4])
        more = f"; and {len(self.rivals) - 4} more" if len(self.rivals) > 4 else ""
        doubt = f"Lowest: {lowest}, but not clearly below {rivals}{more}."
        return f"The data cannot tell which is best. {doubt}"


def verdict_on(cells: Sequence[Cell]) -> Verdict:
    """A tie goes to the baseline. One sentence gives no interval, and so decides nothing."""
    lowest = min(cells, key=lambda cell: (cell.cer.value, cell.cer_change is not None))
    is_testable = lowest.tally.errors.shape[1] > 1
    others = (cell for cell in cells if cell is not lowest)
    rivals = [c for c in others if not is_testable or difference(c.tally, lowest.tally).low <= 0]
    return Verdict(lowest, rivals)
