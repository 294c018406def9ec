"""The checks that pass or fail a run, and the anchors that they compare with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_json
from audex_jax.common.text_files import read_json
from eval.statistics import difference
from eval.summary import Cell

ANCHORS_FORMAT = 1
MARGIN = 0.02
BUNDLED_ANCHORS = Path(__file__).with_name("anchors.json")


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
    file.parent.mkdir(parents=True, exist_ok=True)
    anchor = {**key, "set_name": record["set"]["name"], "cer": cer}
    write_json(file, {"format": ANCHORS_FORMAT, "anchors": [*others, anchor]})


def anchor_gate(cells: Sequence[Cell], anchor: float | None) -> Gate:
    if anchor is None:
        reason = "no anchor for this model, set, judge and protocol; --record-anchor sets one"
        return Gate("anchor", "skipped", reason)
    worst = max(cells, key=lambda cell: cell.cer.value)
    passes = round(worst.cer.value - anchor - MARGIN, 12) <= 0
    relation = "at most" if passes else "more than"
    reason = f"{worst.cer.value:.2%} ({worst.label}) is {relation} 2 points above {anchor:.2%}"
    return Gate("anchor", "pass" if passes else "fail", reason)


def guidance_gate(cells: Sequence[Cell], unguided: float | None, strict: bool) -> Gate:
    if unguided is None:
        return Gate("guidance", "skipped", "this system has no guidance")
    plain = [cell for cell in cells if cell.settings["cfg_scale"] == unguided]
    guided = [cell for cell in cells if cell.settings["cfg_scale"] != unguided]
    if not plain or not guided:
        return Gate("guidance", "skipped", "it needs an unguided and a guided setting")
    if not strict and cells[0].tally.errors.shape[1] < 2:
        return Gate("guidance", "skipped", "a bootstrap needs at least two sentences")

    def twin(cell: Cell) -> Cell:
        """The unguided cell that is most like `cell` in everything else."""
        return max(plain, key=lambda other: len(other.settings.items() & cell.settings.items()))

    gaps = [(difference(cell.tally, twin(cell).tally), cell) for cell in guided]
    gap, cell = max(gaps, key=lambda pair: pair[0].value if strict else pair[0].low)
    is_worse = round(gap.value, 12) > 0 if strict else gap.low > 0
    reason = f"guided ({cell.label}) less unguided is {gap.percent('+')} points"
    return Gate("guidance", "fail" if is_worse else "pass", reason + ", strict" * strict)


def audio_gate(cells: Sequence[Cell]) -> Gate:
    empty = sum(not take["metrics"]["seconds"] for cell in cells for take in cell.utterances)
    return Gate("audio", "fail" if empty else "pass", f"{empty} utterances have no audio")
