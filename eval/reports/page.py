"""One HTML page that works offline: the grid, the worst utterances, and a way through the rest."""

import base64
import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from more_itertools import roundrobin, unique_everseen

from audex_jax.audio.clips import read_audio
from audex_jax.audio.writing import encode_audio
from eval.analysis.cells import Cell
from eval.analysis.summary import Summary
from eval.reports import heatmap, table
from eval.reports.scales import scales_of
from eval.scoring.protocols import protocol_named

WORST_SHOWN = 20
HERE = Path(__file__).parent

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True
)


def summary_html(summary: Summary) -> str:
    return _TEMPLATES.get_template("summary.html").render(_overview(summary))


def report_html(summary: Summary, folder: Path) -> str:
    script = (HERE / "report.js").read_text(encoding="utf-8")
    names = (own.name for own in scales_of(summary.cells) if own.name != "wer")
    return _TEMPLATES.get_template("report.html").render(
        _overview(summary),
        subject=table.subject(summary.evaluation),
        layouts=[heatmap.lay_out(summary, name) for name in names],
        worst=_worst(summary, folder),
        takes=_takes(summary),
        method=_method(summary),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _overview(summary: Summary) -> dict[str, Any]:
    columns = table.columns(summary)
    return {
        "evaluation": summary.evaluation,
        "heading": table.heading(summary.evaluation),
        "headers": list(columns),
        "rows": list(zip(*columns.values(), strict=True)),
        "notes": table.notes(summary),
        "verdict": summary.verdict if len(summary.cells) > 1 else None,
    }


def _method(summary: Summary) -> dict[str, dict[str, Any]]:
    """Facts by name, under their titles."""
    evaluation = summary.evaluation
    return {
        "model": vars(evaluation.model),
        "set": vars(evaluation.set),
        "judge": {"name": evaluation.judge.name, "revision": evaluation.judge.revision},
        "metrics": {name: metric.description for name, metric in evaluation.measures.items()},
        "baseline": summary.baseline.settings,
        "versions": evaluation.versions | {"on": evaluation.device},
    }


def _takes(summary: Summary) -> dict[str, Any]:
    """Every take, for the page's script, in lists that stay small."""
    scales = [own for own in scales_of(summary.cells) if own.name not in ("wer", "flagged")]
    return {
        "cells": [cell.label for cell in summary.cells],
        "metrics": [own.title for own in scales],
        "sentences": [(take.id, take.text) for take in summary.baseline.runs[0].utterances],
        "takes": [
            (
                index,
                None if run.seed is None else str(run.seed),
                sentence,
                take.transcript,
                take.flags,
                take.audio,
                [scale.number(take.metrics.get(scale.name)) for scale in scales],
            )
            for index, cell in enumerate(summary.cells)
            for run in cell.runs
            for sentence, take in enumerate(run.utterances)
        ],
    }


def _worst(summary: Summary, folder: Path) -> list[dict[str, Any]]:
    """The cells take turns, so that a broken one cannot fill the list."""

    def badness(take: dict[str, Any]) -> tuple[float, bool]:
        return take["metrics"]["cer"], bool(take["flags"])

    def faulty(cell: Cell) -> list[dict[str, Any]]:
        """The worst take of each sentence, the worst of them first."""
        label = cell.label
        takes = (
            {"label": label, "run_seed": run.seed, **vars(utterance)}
            for run in cell.runs
            for utterance in run.utterances
            if utterance.metrics["cer"] or utterance.flags
        )
        ordered = sorted(takes, key=badness, reverse=True)
        return list(islice(unique_everseen(ordered, lambda take: take["id"]), WORST_SHOWN))

    by_cell = sorted(filter(None, map(faulty, summary.cells)), key=lambda own: badness(own[0]))
    turns = unique_everseen(roundrobin(*by_cell[::-1]), lambda own: (own["id"], own["transcript"]))
    shown = sorted(islice(turns, WORST_SHOWN), key=badness, reverse=True)
    evaluation = summary.evaluation
    words = partial(protocol_named(evaluation.protocol).words, language=evaluation.set.language)
    for take in shown:
        take["changes"] = list(_changes(words(take["text"]), words(take["transcript"])))
        take["wav"] = base64.b64encode(encode_audio(*read_audio(folder / take["audio"]))).decode()
    return shown


def _changes(wanted: list[str], heard: list[str]) -> Iterator[tuple[str, str]]:
    """Runs of words, each marked `same`, `missed` or `extra`."""
    import jiwer

    for chunk in jiwer.process_words(" ".join(wanted), " ".join(heard)).alignments[0]:
        if words := wanted[chunk.ref_start_idx : chunk.ref_end_idx]:
            yield "same" if chunk.type == "equal" else "missed", " ".join(words)
        if chunk.type in ("substitute", "insert"):
            yield "extra", " ".join(heard[chunk.hyp_start_idx : chunk.hyp_end_idx])
