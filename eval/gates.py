"""The checks that pass or fail a run, and the anchors that they compare with."""

import operator
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_json, writing
from audex_jax.common.text_files import read_json
from eval.statistics import difference
from eval.summary import Cell

ANCHORS_FORMAT = 1
MARGIN = 0.02
BUNDLED_ANCHORS = Path(__file__).with_name("anchors.json")
RULE = re.compile(
    r"\s*(?P<name>[^<>=]+?)(?P<change>_change)?(?:\.(?P<end>low|high))?\s*(?P<relation>[<>]=?)"
    r"\s*(?P<bound>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?P<percent>%?)\s*"
)
RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Gate:
    name: str
    status: Literal["pass", "fail", "skipped"]
    reason: str


def anchors_file(chosen: StrPath | None) -> Path:
    if chosen is not None:
        return Path(chosen).expanduser()
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data / "audex-jax" / "anchors.json"


def read_anchors(file: Path) -> list[dict[str, Any]]:
    if not file.exists():
        return []
    check_format(fields := read_json(file), ANCHORS_FORMAT, file, "a file of anchors")
    anchors = fields.get("anchors")
    if not isinstance(anchors, list) or not all(map(_has_cer, anchors)):
        raise InputError(f"{file} is damaged: each anchor needs a cer")
    return anchors


def _has_cer(anchor: Any) -> bool:
    return isinstance(anchor, dict) and isinstance(anchor.get("cer"), int | float)


def anchor_key(record: dict[str, Any]) -> dict[str, str]:
    return {
        "model": record["model"]["name"],
        "set": record["set"]["hash"],
        "judge": record["judge"]["name"],
        "protocol": record["protocol"],
    }


def find_anchor(record: dict[str, Any], file: Path) -> float | None:
    """The user's own anchor, or else one that ships with the package."""
    anchors = read_anchors(file) + read_anchors(BUNDLED_ANCHORS)
    return next((a["cer"] for a in anchors if anchor_key(record).items() <= a.items()), None)


def record_anchor(record: dict[str, Any], cer: float, file: Path) -> None:
    key = anchor_key(record)
    others = [anchor for anchor in read_anchors(file) if not key.items() <= anchor.items()]
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    anchor = {**key, "set_name": record["set"]["name"], "cer": cer}
    write_json(file, {"format": ANCHORS_FORMAT, "anchors": [*others, anchor]})


def anchor_gate(cells: Sequence[Cell], anchor: float | None) -> Gate:
    if anchor is None or not cells:
        reason = "no anchor for this model, set, judge and protocol; --record-anchor sets one"
        return Gate("anchor", "skipped", reason)
    worst = max(cells, key=lambda cell: cell.cer.value)
    passes = round(worst.cer.value - anchor - MARGIN, 12) <= 0
    relation = "at most" if passes else "more than"
    reason = f"{worst.cer.value:.2%} ({worst.label}) is {relation} 2 points above {anchor:.2%}"
    return Gate("anchor", "pass" if passes else "fail", reason)


def guidance_gate(cells: Sequence[Cell], strict: bool) -> Gate:
    if all(cell.unguided is None for cell in cells):
        return Gate("guidance", "skipped", "this system has no guidance")
    plain: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.unguided is not None and cell.settings["cfg_scale"] == cell.unguided:
            plain.setdefault(repr(cell.variants), []).append(cell)
    guided = [
        cell
        for cell in cells
        if repr(cell.variants) in plain and cell.settings["cfg_scale"] != cell.unguided
    ]
    if not guided:
        return Gate("guidance", "skipped", "it needs an unguided and a guided setting")
    if not strict and cells[0].tally.sentences < 2:
        return Gate("guidance", "skipped", "a bootstrap needs at least two sentences")

    def all_but_guidance(cell: Cell) -> str:
        return repr((cell.variants, cell.settings | {"cfg_scale": None}))

    exact = {all_but_guidance(cell): cell for group in plain.values() for cell in group}

    def twin(cell: Cell) -> Cell:
        """The unguided cell that is most like `cell` in everything else."""
        return exact.get(all_but_guidance(cell)) or max(
            plain[repr(cell.variants)],
            key=lambda own: len(own.settings.items() & cell.settings.items()),
        )

    gaps = [(difference(cell.tally, twin(cell).tally), cell) for cell in guided]
    gap, cell = max(gaps, key=lambda pair: pair[0].value if strict else pair[0].low)
    is_worse = round(gap.value, 12) > 0 if strict else gap.low > 0
    reason = f"guided ({cell.label}) less unguided is {gap.percent('+')} points"
    return Gate("guidance", "fail" if is_worse else "pass", reason + ", strict" * strict)


def audio_gate(cells: Sequence[Cell]) -> Gate:
    empty = sum(not take["metrics"]["seconds"] for cell in cells for take in cell.utterances)
    return Gate("audio", "fail" if empty else "pass", f"{empty} utterances have no audio")


@dataclass(frozen=True)
class Rule:
    """A user's gate, such as `mos>=3` or `cer_change.high<1%`. Every cell must keep it."""

    text: str
    metric: str
    is_change: bool
    end: str
    relation: str
    bound: float

    @classmethod
    def parse(cls, text: Any, metrics: Collection[str]) -> Self:
        if not isinstance(text, str) or not (parts := RULE.fullmatch(text)):
            raise InputError(f"a gate should be like mos>=3 or cer_change<1%, not {text!r:.60}")
        name, is_change = parts["name"], bool(parts["change"])
        if is_change and f"{name}_change" in metrics:
            name, is_change = f"{name}_change", False
        if name not in metrics:
            raise InputError(f"the gate {text} needs {name} among the metrics")
        bound = float(parts["bound"]) / (100 if parts["percent"] else 1)
        return cls(text.strip(), name, is_change, parts["end"] or "value", parts["relation"], bound)

    def gate(self, cells: Sequence[Cell]) -> Gate:
        figures = {}
        for cell in cells:
            if self.is_change and cell.is_baseline:
                continue
            if not (found := (cell.changes if self.is_change else cell.metrics).get(self.metric)):
                return Gate(self.text, "fail", f"{cell.label} has no {self.metric}")
            figures[cell.label] = round(getattr(found, self.end), 12)
        if not figures:
            return Gate(self.text, "skipped", "a change needs more than one cell")
        worst = (max if "<" in self.relation else min)(figures, key=figures.__getitem__)
        passes = RELATIONS[self.relation](figures[worst], round(self.bound, 12))
        reason = f"the worst is {figures[worst]:.4g} ({worst})"
        return Gate(self.text, "pass" if passes else "fail", reason)
