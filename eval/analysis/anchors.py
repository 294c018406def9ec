"""Anchors: recorded CERs that later runs must not exceed by much."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_json, writing
from audex_jax.common.text_files import read_json
from eval.records import Anchor, Evaluation
from eval.storage.results_file import type_adapter

ANCHORS_FORMAT = 1
BUNDLED_ANCHORS = Path(__file__).with_name("anchors.json")


def anchors_file(path: StrPath | None) -> Path:
    """The file that the argument `anchors` names, which by default is in the user's home."""
    if path is not None:
        return Path(path).expanduser()
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data_home / "audex-jax" / "anchors.json"


def read_anchors(file: Path) -> list[Anchor]:
    """The anchors in a file. There are none if it does not exist."""
    if not file.exists():
        return []
    content = read_json(file)
    check_format(content, ANCHORS_FORMAT, file, "a file of anchors")
    try:
        return type_adapter(list[Anchor]).validate_python(content.get("anchors"))
    except ValueError:  # which pydantic's ValidationError is
        fields = "a model, set, judge, protocol and cer"
        raise InputError(f"{file} is damaged: each anchor needs {fields}") from None


def anchor_for(evaluation: Evaluation) -> float | None:
    """The CER of the first anchor that fits: one of the evaluation's, or else of the package's."""
    key = _anchor_key(evaluation)
    for anchor in evaluation.criteria.anchors + read_anchors(BUNDLED_ANCHORS):
        if _has_key(asdict(anchor), key):
            return anchor.cer
    return None


def record_anchor(evaluation: Evaluation, cer: float, file: Path) -> None:
    """Store `cer` as the anchor of evaluations like this one, in a file that may be new."""
    key = _anchor_key(evaluation)
    entries = []
    if read_anchors(file):  # refuses a damaged file
        # They stay JSON, so that any notes in them are written back.
        entries = [entry for entry in read_json(file)["anchors"] if not _has_key(entry, key)]
    entries.append({**key, "set_name": evaluation.set.name, "cer": cer})
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    write_json(file, {"format": ANCHORS_FORMAT, "anchors": entries})


def _anchor_key(evaluation: Evaluation) -> dict[str, str]:
    """The fields that say what an anchor belongs to."""
    return {
        "model": evaluation.model.name,
        "set": evaluation.set.hash,
        "judge": evaluation.judge.name,
        "protocol": evaluation.protocol,
    }


def _has_key(entry: dict[str, Any], key: dict[str, str]) -> bool:
    return all(entry[name] == value for name, value in key.items())
