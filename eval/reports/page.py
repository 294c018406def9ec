"""One HTML page that works offline: the grid, the worst utterances, and a way through the rest."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from eval.analysis.summary import Summary
from eval.reports import heatmap, table
from eval.reports.scales import scales_of
from eval.reports.worst import worst_takes

HERE = Path(__file__).parent

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True
)


def summary_html(summary: Summary) -> str:
    """The table, the verdict and the gates, for a notebook."""
    return _TEMPLATES.get_template("summary.html").render(_summary_context(summary))


def report_html(summary: Summary, folder: Path) -> str:
    """The whole page, for the results folder that holds the audio."""
    script = (HERE / "report.js").read_text(encoding="utf-8")
    script_hash = hashlib.sha256(script.encode()).digest()  # the page's policy runs no other script
    mapped_metrics = [scale.name for scale in scales_of(summary.cells) if scale.name != "wer"]
    return _TEMPLATES.get_template("report.html").render(
        _summary_context(summary),
        subject=table.subject(summary.evaluation),
        grids=[heatmap.lay_out(summary, name) for name in mapped_metrics],
        worst=worst_takes(summary, folder),
        takes=_script_data(summary),
        method=_method_facts(summary),
        script=script,
        script_hash=base64.b64encode(script_hash).decode(),
    )


def _summary_context(summary: Summary) -> dict[str, Any]:
    """The variables of `summary.html`."""
    columns = table.columns(summary)
    return {
        "evaluation": summary.evaluation,
        "heading": table.heading(summary.evaluation),
        "headers": list(columns),
        "rows": list(zip(*columns.values(), strict=True)),
        "notes": table.notes(summary),
        "verdict": summary.verdict if len(summary.cells) > 1 else None,
    }


def _method_facts(summary: Summary) -> dict[str, dict[str, Any]]:
    """How the results were made: facts by name, under their titles."""
    evaluation = summary.evaluation
    return {
        "model": vars(evaluation.model),
        "set": vars(evaluation.set),
        "judge": {"name": evaluation.judge.name, "revision": evaluation.judge.revision},
        "metrics": {name: metric.description for name, metric in evaluation.measures.items()},
        "baseline": summary.baseline.settings,
        "versions": evaluation.versions | {"on": evaluation.device},
    }


def _script_data(summary: Summary) -> dict[str, Any]:
    """Every take, as JSON for `report.js`. Each is a list with no keys, to keep the page small."""
    scales = [scale for scale in scales_of(summary.cells) if scale.name not in ("wer", "flagged")]
    takes = []
    for cell_index, cell in enumerate(summary.cells):
        for run in cell.runs:
            seed = None if run.seed is None else str(run.seed)
            for sentence_index, utterance in enumerate(run.utterances):
                values = [scale.format_value(utterance.metrics.get(scale.name)) for scale in scales]
                take = [
                    cell_index,
                    seed,
                    sentence_index,
                    utterance.transcript,
                    utterance.flags,
                    utterance.audio,
                    values,
                ]
                takes.append(take)
    first_run = summary.baseline.runs[0]
    return {
        "cells": [cell.label for cell in summary.cells],
        "metrics": [scale.title for scale in scales],
        "sentences": [(utterance.id, utterance.text) for utterance in first_run.utterances],
        "takes": takes,
    }
