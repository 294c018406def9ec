"""From measured utterances to rates, gates and a verdict, and the files that hold them."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, read_bytes, write_json, write_whole
from audex_jax.common.text_files import read_json
from audex_jax.metrics import ERROR_RATES, SYNONYMS, direction_of
from eval import gates, reports
from eval.journal import RESULTS_FILE
from eval.protocols import Protocol, protocol_named
from eval.statistics import Tally
from eval.summary import Cell, Summary

FORMAT = 1


@dataclass(frozen=True)
class Criteria:
    """How results are scored and gated. None of it needs the audio."""

    protocol: Protocol
    rules: list[gates.Rule]
    rank_by: str
    strict: bool
    anchors: Path

    @classmethod
    def of(
        cls,
        metrics: Collection[str],
        protocol: str,
        rules: str | Iterable[str] | None,
        rank_by: str,
        strict: bool,
        anchors: StrPath | None,
    ) -> Self:
        known = [*ERROR_RATES, *metrics]
        rank_by = SYNONYMS.get(rank_by, rank_by) if rank_by not in known else rank_by
        if not isinstance(rank_by, str) or direction_of(rank_by)[0] not in known:
            raise InputError(f"rank_by should be one of {', '.join(known)}, not {rank_by!r:.40}")
        listed = [rules] if isinstance(rules, str) else rules or ()
        parsed = [gates.Rule.parse(text, known) for text in listed]
        gates.read_anchors(file := gates.anchors_file(anchors))
        return cls(protocol_named(protocol), parsed, rank_by, bool(strict), file)


def conclude(record: dict[str, Any], criteria: Criteria, folder: Path) -> dict[str, Any]:
    """Complete the record, and write it with its reports."""
    protocol, runs = criteria.protocol, record["runs"]
    for run in runs:
        _score(run, protocol, record["set"]["language"])
    record = {"format": FORMAT} | record
    record |= dict.fromkeys(("protocol", "normaliser"), protocol.name)
    record |= {"averaging": protocol.averaging, "rank_by": criteria.rank_by}
    record |= {"strict": criteria.strict, "rules": [rule.text for rule in criteria.rules]}
    summary = Summary(record)
    cells, is_upstream = summary.cells, protocol.is_strict
    systems = record.get("systems", [record["model"]] * len(cells))
    anchored = [
        c for c, own in zip(cells, systems, strict=True) if own["name"] == record["model"]["name"]
    ]
    checks = [
        gates.anchor_gate(anchored, gates.find_anchor(record, criteria.anchors)),
        gates.guidance_gate(cells, criteria.strict or is_upstream),
        *[gates.audio_gate(cells)] * is_upstream,
        *(rule.gate(cells) for rule in criteria.rules),
    ]
    del record["runs"]  # the long part goes last
    record |= {
        "gates": list(map(asdict, checks)),
        "best": cells.index(summary.best) if summary.best else None,
        "verdict": str(summary.verdict) if len(cells) > 1 else None,
        "cells": list(map(_figures, cells)),
        "runs": runs,
    }
    _keep_earlier(folder, record)
    write_json(folder / RESULTS_FILE, record)
    reports.write_all(folder, summary)
    return record


def earlier_files(folder: Path) -> list[Path]:
    """The results that later ones replaced, the oldest first."""
    files = (own for own in folder.glob("results.*.json") if own.suffixes[0][1:].isdecimal())
    return sorted(files, key=lambda own: int(own.suffixes[0][1:]))


def _keep_earlier(folder: Path, record: dict[str, Any]) -> None:
    if not (file := folder / RESULTS_FILE).is_file():
        return
    try:
        earlier = read_json(file)
        is_same = all(earlier[name] == record[name] for name in ("judge", "protocol", "runs"))
    except (InputError, KeyError, TypeError):  # what is damaged is kept too
        is_same = False
    if not is_same:
        number = max((int(own.suffixes[0][1:]) for own in earlier_files(folder)), default=0) + 1
        write_whole(folder / f"results.{number}.json", read_bytes(file))


def _score(run: dict[str, Any], protocol: Protocol, language: str) -> None:
    for own in (utterances := run.pop("utterances")):
        rates = protocol.metrics(own["text"], own["transcript"], language)
        own["metrics"] = rates | own["metrics"] | rates
        flags = [flag for flag in own["flags"] if flag != "no_reference"]
        own["flags"] = flags + ["no_reference"] * (not rates["chars"])
    scored = {"utterances": utterances}
    run |= {
        name: Tally.of([scored], name, protocol.averaging).rate for name in ERROR_RATES
    } | scored


def _figures(cell: Cell) -> dict[str, Any]:
    estimates = {name: getattr(cell, name) for name in ("cer", "wer", "cer_change", "wer_change")}
    return {
        "label": cell.label,
        "settings": cell.settings,
        "variants": cell.variants,
        **{name: estimate and estimate._asdict() for name, estimate in estimates.items()},
        "similarity": cell.similarity,
        "metrics": {name: own._asdict() for name, own in cell.metrics.items()},
        "changes": {name: own._asdict() for name, own in cell.changes.items()},
        "flags": dict(cell.flags),
    }
