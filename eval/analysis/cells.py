"""Runs gathered into cells, each with its intervals and its differences from the baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from more_itertools import map_reduce

from audex_jax.common.errors import InputError
from audex_jax.metrics import ERROR_RATES
from eval.analysis.statistics import (
    Difference,
    Estimate,
    HasDifferences,
    Tally,
    differences,
    estimates,
)
from eval.records import CellInfo, Evaluation, Run, Utterance
from eval.scoring.protocols import EDIT_KINDS, UNITS, protocol_named

CellLike = CellInfo | str | int | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Cell(CellInfo, HasDifferences):
    """One setting over all its seeds. Its differences are paired, against the baseline."""

    runs: list[Run]
    tallies: dict[str, Tally]
    is_baseline: bool
    metrics: dict[str, Estimate] = field(default_factory=dict)
    differences: dict[str, Difference] = field(default_factory=dict)

    @property
    def cer(self) -> Estimate:
        return self.metrics["cer"]

    @property
    def wer(self) -> Estimate:
        return self.metrics["wer"]

    @property
    def similarity(self) -> float | None:
        return self.metrics["similarity"].value if "similarity" in self.metrics else None

    @cached_property
    def utterances(self) -> list[Utterance]:
        return [utterance for run in self.runs for utterance in run.utterances]

    @property
    def flags(self) -> Counter[str]:
        return Counter(flag for utterance in self.utterances for flag in utterance.flags)

    @cached_property
    def edit_rates(self) -> dict[str, float]:
        """Each kind of edit, such as `char_deletions`, over the length of all the references."""
        counts = [utterance.metrics for utterance in self.utterances]
        rates = {}
        for unit in UNITS.values():
            length = max(sum(count[f"{unit}s"] for count in counts), 1)
            for name in (f"{unit}_{kind}" for kind in EDIT_KINDS):
                if name in counts[0]:
                    rates[name] = sum(count[name] for count in counts) / length
        return rates

    @property
    def share_above_50(self) -> float:
        """The share of its takes whose CER is above 50%."""
        return sum(take.metrics["cer"] > 0.5 for take in self.utterances) / len(self.utterances)

    def __repr__(self) -> str:
        return f"Cell({self.label}: CER {self.cer.percent()})"


def index_of(cells: Sequence[CellInfo], wanted: CellLike) -> int:
    """Find a cell by its label, its name, its index, or a dict of some of its values."""

    def matches(index: int, cell: CellInfo) -> bool:
        if isinstance(wanted, Mapping):
            values = cell.settings | cell.variants
            return all(values.get(name) == value for name, value in wanted.items())
        if isinstance(wanted, CellInfo):
            return wanted.coordinates == cell.coordinates
        return wanted in (index, *cell.variants.values())

    found = [index for index, cell in enumerate(cells) if cell.label == wanted]
    found = found or [index for index, cell in enumerate(cells) if matches(index, cell)]
    if len(found) != 1:
        labels = "; ".join(cells[index].label for index in found or range(len(cells)))
        problem = "fits several cells" if found else "is not one of the cells"
        raise InputError(f"{wanted!r:.60} {problem}: {labels:.400}")
    return found[0]


def differences_from(reference: Cell, cells: Sequence[Cell], metric: str) -> dict[Cell, Difference]:
    """Each other cell less `reference`, with p-values that are adjusted for their number."""
    if metric not in reference.tallies:
        return {}
    others = [cell for cell in cells if cell is not reference and metric in cell.tallies]
    found = differences([(reference.tallies[metric], cell.tallies[metric]) for cell in others])
    return {cell: difference for cell, difference in zip(others, found, strict=True) if difference}


def summarise(evaluation: Evaluation) -> list[Cell]:
    metrics = evaluation.metrics
    averaging = protocol_named(evaluation.protocol).averaging
    cells = []
    for index, runs in map_reduce(evaluation.runs, lambda run: run.cell).items():
        tallies = {name: Tally.of(runs, name, averaging) for name in metrics}
        measured = {k: v for k, v in tallies.items() if k in ERROR_RATES or v.sizes.any()}
        info, is_baseline = evaluation.cells[index], index == evaluation.baseline
        cells.append(Cell(**vars(info), runs=runs, tallies=measured, is_baseline=is_baseline))

    intervals = iter(estimates([tally for cell in cells for tally in cell.tallies.values()]))
    for cell in cells:
        cell.metrics.update({name: next(intervals) for name in cell.tallies})
    for name in metrics:
        for cell, difference in differences_from(cells[evaluation.baseline], cells, name).items():
            cell.differences[name] = difference
    return cells
