"""The content of `results.json`: the evaluation, and the figures that follow from it."""

from typing import Any

from audex_jax.metrics import ERROR_RATES
from eval.analysis.cells import Cell
from eval.analysis.statistics import Tally
from eval.analysis.summary import Summary
from eval.scoring.protocols import protocol_named
from eval.storage.results_file import to_json


def record_of(summary: Summary) -> dict[str, Any]:
    evaluation, cells = summary.evaluation, summary.cells
    averaging = protocol_named(evaluation.protocol).averaging
    record = to_json(evaluation)
    cell_records, run_records = record.pop("cells"), record.pop("runs")  # the long parts go last
    similarity = evaluation.measures.get("similarity")
    record |= {
        "normaliser": evaluation.protocol,
        "averaging": averaging,
        "similarity": similarity and similarity.description,
        "metrics": {name: metric.description for name, metric in evaluation.measures.items()},
        "systems": [vars(cell.system) for cell in cells],
        "unguided": [cell.unguided for cell in cells],
        "best": cells.index(summary.best) if summary.best else None,
        "verdict": str(summary.verdict) if len(cells) > 1 else None,
        "cells": [_figures(cell) | rest for cell, rest in zip(cells, cell_records, strict=True)],
        "runs": [],
    }
    for run, rest in zip(evaluation.runs, run_records, strict=True):
        cell = cells[run.cell]
        settings = cell.settings if run.seed is None else cell.settings | {"seed": run.seed}
        figures = {name: settings.get(name) for name in ("cfg_scale", "temperature")}
        figures |= {name: Tally.of([run], name, averaging).rate for name in ERROR_RATES}
        record["runs"].append(figures | {"settings": settings, "variants": cell.variants} | rest)
    return record


def _figures(cell: Cell) -> dict[str, Any]:
    metrics = {name: estimate._asdict() for name, estimate in cell.metrics.items()}
    changes = {name: vars(difference) for name, difference in cell.differences.items()}
    return {
        "label": cell.label,
        **{name: metrics[name] for name in ERROR_RATES},
        **{f"{name}_change": changes.get(name) for name in ERROR_RATES},
        "similarity": cell.similarity,
        "metrics": metrics,
        "changes": changes,
        "edit_rates": cell.edit_rates,
        "share_above_50": cell.share_above_50,
        "flags": dict(cell.flags),
    }
