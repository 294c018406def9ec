"""Anchors: recorded CERs that later runs must not exceed by much."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_json, writing
from audex_jax.common.text_files import read_json
from eval.records import Anchor, Evaluation

ANCHORS_FORMAT = 1
BUNDLED_ANCHORS = Path(__file__).with_name("anchors.json")


def anchors_file(chosen: StrPath | None) -> Path:
    if chosen is not None:
        return Path(chosen).expanduser()
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data / "audex-jax" / "anchors.json"


def read_anchors(file: Path) -> list[Anchor]:
    names = [field.name for field in fields(Anchor)]
    return [Anchor(*(entry[name] for name in names)) for entry in _entries(file)]


def anchor_for(evaluation: Evaluation) -> float | None:
    """The evaluation's own anchor, or else one that ships with the package."""
    anchors = evaluation.criteria.anchors + read_anchors(BUNDLED_ANCHORS)
    key = _key_of(evaluation).items()
    return next((anchor.cer for anchor in anchors if key <= vars(anchor).items()), None)


def record_anchor(evaluation: Evaluation, cer: float, file: Path) -> None:
    key = _key_of(evaluation)
    others = [entry for entry in _entries(file) if not key.items() <= entry.items()]
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    entry = {**key, "set_name": evaluation.set.name, "cer": cer}
    write_json(file, {"format": ANCHORS_FORMAT, "anchors": [*others, entry]})


def _key_of(evaluation: Evaluation) -> dict[str, str]:
    return {
        "model": evaluation.model.name,
        "set": evaluation.set.hash,
        "judge": evaluation.judge.name,
        "protocol": evaluation.protocol,
    }


def _entries(file: Path) -> list[dict[str, Any]]:
    if not file.exists():
        return []
    content = read_json(file)
    check_format(content, ANCHORS_FORMAT, file, "a file of anchors")
    entries = content.get("anchors")
    if not isinstance(entries, list) or not all(map(_is_whole, entries)):
        raise InputError(
            f"{file} is damaged: each anchor needs a model, set, judge, protocol and cer"
        )
    return entries


def _is_whole(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("cer"), int | float):
        return False
    return all(isinstance(entry.get(name), str) for name in ("model", "set", "judge", "protocol"))
