"""Runs gathered into cells, and what the cells say about the best setting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from more_itertools import map_reduce

from audex_jax.metrics import ERROR_RATES, direction_of
from eval.statistics import Estimate, Tally, difference, estimate

Point = tuple[dict[str, str], dict[str, Any]]  # a cell's variants and its settings

# Results that do not record these came from one of the families that then had guidance.
UNGUIDED = {"audex": 1.0, "ming": 0.0}
PERCENTAGES = (*ERROR_RATES, "flagged")
NAMES_LISTED = 4


@dataclass(frozen=True, eq=False, repr=False)
class Cell:
    """One setting over all its seeds. The changes are paired, against the baseline."""

    label: str
    settings: dict[str, Any]
    variants: dict[str, str]
    runs: list[dict[str, Any]]
    tallies: dict[str, Tally]
    metrics: dict[str, Estimate]
    changes: dict[str, Estimate]
    is_baseline: bool
    unguided: float | None  # the `cfg_scale` that is no guidance in its system

    @property
    def tally(self) -> Tally:
        return self.tallies["cer"]

    @property
    def cer(self) -> Estimate:
        return self.metrics["cer"]

    @property
    def wer(self) -> Estimate:
        return self.metrics["wer"]

    @property
    def cer_change(self) -> Estimate | None:
        return self.changes.get("cer")

    @property
    def wer_change(self) -> Estimate | None:
        return self.changes.get("wer")

    @property
    def similarity(self) -> float | None:
        return self.metrics["similarity"].value if "similarity" in self.metrics else None

    @cached_property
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

    def __repr__(self) -> str:
        return f"Cell({self.label}: CER {self.cer.percent()})"


def varying(cells: Sequence[dict[str, Any]]) -> list[str]:
    """The options that differ between cells, guidance first."""
    names = dict.fromkeys(name for cell in cells for name in cell)
    differing = (name for name in names if len({cell.get(name) for cell in cells}) > 1)
    return sorted(differing, key=lambda name: name != "cfg_scale")


def axes_of(points: Sequence[Point]) -> list[str]:
    """The named axes, and the options that vary under one choice of those."""
    groups = map_reduce(points, lambda point: repr(point[0]), lambda point: point[1]).values()
    return list(dict.fromkeys([*points[0][0], *(name for own in groups for name in varying(own))]))


def coordinates(point: Point, axes: Sequence[str]) -> dict[str, Any]:
    own = point[1] | point[0]
    return {axis: own[axis] for axis in axes if axis in own}


def label_of(values: dict[str, Any]) -> str:
    def words(axis: str, value: Any) -> str:
        if isinstance(value, str):
            return (
                value if axis in ("cell", "model") and not value.isdecimal() else f"{axis} {value}"
            )
        return f"{'cfg' if axis == 'cfg_scale' else axis} {value!r}".removesuffix(".0")

    return ", ".join(words(*own) for own in values.items()) or "as given"


def labels_of(points: Sequence[Point]) -> list[str]:
    axes = axes_of(points)
    return [label_of(coordinates(point, axes)) for point in points]


def symbol_of(metric: str) -> str:
    return metric.upper() if metric in (*ERROR_RATES, "mos") else metric


@dataclass(frozen=True)
class Verdict:
    metric: str
    sign: int  # 1 if higher is better
    leader: Cell
    rivals: list[Cell]  # the cells that the data cannot tell from the leader

    @property
    def is_decisive(self) -> bool:
        return not self.rivals

    def __str__(self) -> str:
        if not (own := self.leader.metrics.get(self.metric)):
            return f"The data cannot tell which is best: no cell has {self.metric}."
        number = f"{own.value:.2%}" if self.metric in PERCENTAGES else f"{own.value:.4g}"
        figure = f"{symbol_of(self.metric)} {number}"
        more, most, side = (
            ("higher", "Highest", "above") if self.sign > 0 else ("lower", "Lowest", "below")
        )
        if self.is_decisive:
            interval = f"{more} than every other cell by a paired 95% interval"
            return f"Best: {self.leader.label} ({figure}), {interval}."
        if tied := [
            c for c in self.rivals if abs(c.metrics[self.metric].value - own.value) < 1e-12
        ]:
            doubt = f"These tie at {figure}: {_listed([self.leader, *tied])}."
        else:
            leader = f"{self.leader.label} ({figure})"
            doubt = f"{most}: {leader}, but not clearly {side} {_listed(self.rivals)}."
        return f"The data cannot tell which is best. {doubt}"


def _listed(cells: Sequence[Cell]) -> str:
    more = [f"and {len(cells) - NAMES_LISTED} more"] * (len(cells) > NAMES_LISTED)
    return "; ".join([*(cell.label for cell in cells[:NAMES_LISTED]), *more])


def verdict_on(cells: Sequence[Cell], rank_by: str = "cer") -> Verdict:
    """A tie goes to the baseline. One sentence gives no interval, and so decides nothing."""
    name, sign = direction_of(rank_by)
    if not (ranked := [cell for cell in cells if name in cell.metrics]):
        return Verdict(name, sign, cells[0], list(cells))
    leader = max(ranked, key=lambda own: (sign * own.metrics[name].value, own.is_baseline))

    def is_beaten(cell: Cell) -> bool:
        _, *ends = difference(leader.tallies[name], cell.tallies[name])
        return leader.tally.sentences > 1 and min(sign * end for end in ends) > 0

    return Verdict(name, sign, leader, [c for c in ranked if c is not leader and not is_beaten(c)])


class Summary:
    """`record` is the content of `results.json`."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        others = record.get("metrics", ["similarity"] if record.get("similarity") else [])
        self.metrics: list[str] = [*ERROR_RATES, *others]
        groups = list(map_reduce(self.runs, lambda run: run["cell"]).values())
        points = [
            (own.get("variants", {}), {k: v for k, v in own["settings"].items() if k != "seed"})
            for own, *_ in groups
        ]
        self.axes = axes_of(points)
        tallies = list(map(self._tallies, groups))
        base, by_family = tallies[record["baseline"]], UNGUIDED.get(record["model"].get("family"))
        unguided = record.get("unguided", [by_family] * len(groups))
        self.cells: list[Cell] = []
        for point, runs, own, scale in zip(points, groups, tallies, unguided, strict=True):
            metrics = {name: estimate(tally) for name, tally in own.items()}
            changes = {n: difference(own[n], base[n]) for n in own if n in base and own is not base}
            label = label_of(coordinates(point, self.axes))
            cell = Cell(label, point[1], point[0], runs, own, metrics, changes, own is base, scale)
            self.cells.append(cell)

    @property
    def runs(self) -> list[dict[str, Any]]:
        """One for each cell and seed."""
        return self.record["runs"]

    @property
    def baseline(self) -> Cell:
        """The cell that the others are compared with."""
        return self.cells[self.record["baseline"]]

    @cached_property
    def verdict(self) -> Verdict:
        return verdict_on(self.cells, self.record.get("rank_by", "cer"))

    @property
    def best(self) -> Cell | None:
        """The cell that beats all others, or None if the data cannot tell."""
        return self.verdict.leader if self.verdict.is_decisive else None

    def _tallies(self, runs: list[dict[str, Any]]) -> dict[str, Tally]:
        every = {name: Tally.of(runs, name, self.record["averaging"]) for name in self.metrics}
        return {name: own for name, own in every.items() if name in ERROR_RATES or own.sizes.any()}
