"""Anchors: recorded CERs that later runs must not exceed by much."""

import os
from pathlib import Path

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
    from pydantic import TypeAdapter, ValidationError  # slow to import

    if not file.exists():
        return []
    content = read_json(file)
    check_format(content, ANCHORS_FORMAT, file, "a file of anchors")
    try:
        return TypeAdapter(list[Anchor]).validate_python(content.get("anchors"))
    except ValidationError:
        needed = "a model, set, judge, protocol and cer"
        raise InputError(f"{file} is damaged: each anchor needs {needed}") from None


def anchor_for(evaluation: Evaluation) -> float | None:
    """The evaluation's own anchor, or else one that ships with the package."""
    anchors = evaluation.criteria.anchors + read_anchors(BUNDLED_ANCHORS)
    key = _key_of(evaluation).items()
    return next((anchor.cer for anchor in anchors if key <= vars(anchor).items()), None)


def record_anchor(evaluation: Evaluation, cer: float, file: Path) -> None:
    key = _key_of(evaluation)
    entries = read_json(file)["anchors"] if read_anchors(file) else []  # with any notes in them
    others = [entry for entry in entries if not key.items() <= entry.items()]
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
