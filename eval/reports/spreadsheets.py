"""Results as rows, and as CSV in which a text can never be taken for a formula."""

import csv
import io
from typing import Any

from audex_jax.metrics import ERROR_RATES
from eval.analysis.cells import Cell
from eval.analysis.summary import Summary
from eval.labels import varying

FORMULA_STARTS = ("=", "+", "-", "@")


def cell_rows(summary: Summary) -> list[dict[str, Any]]:
    def row(cell: Cell, place: dict[str, Any]) -> dict[str, Any]:
        figures: dict[str, float | None] = {}
        for names in (ERROR_RATES, summary.metrics[len(ERROR_RATES) :]):
            estimates = {name: cell.metrics.get(name) for name in names}
            estimates |= {f"{name}_change": cell.changes.get(name) for name in names}
            for name, estimate in estimates.items():
                columns = (name, f"{name}_low", f"{name}_high")
                figures |= dict(zip(columns, estimate or (None,) * 3, strict=True))
        flagged = sum(bool(utterance.flags) for utterance in cell.utterances)
        # The metric `flagged`, which is a rate, takes the place of this count.
        counts = {"utterances": len(cell.utterances), "flagged": flagged, "similarity": None}
        others = {name: value for name, value in counts.items() if name not in figures}
        p_values = {f"{name}_p_value": cell.p_values.get(name) for name in summary.metrics}
        errors = cell.edit_rates | {"share_above_50": cell.share_above_50}
        return place | figures | others | {"label": cell.label} | p_values | errors

    return list(map(row, summary.cells, _places(summary)))


def utterance_rows(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            **place,
            "seed": run.seed,
            "id": utterance.id,
            "text": utterance.text,
            "transcript": utterance.transcript,
            "stop_reason": utterance.stop_reason,
            "flags": " ".join(utterance.flags),
            "takes": len(utterance.takes),
            **utterance.metrics,
            "audio": utterance.audio,
            "label": cell.label,
            "take_seed": utterance.seed,
        }
        for cell, place in zip(summary.cells, _places(summary), strict=True)
        for run in cell.runs
        for utterance in run.utterances
    ]


def _places(summary: Summary) -> list[dict[str, Any]]:
    """For each cell, its value of every axis and of every other option that differs."""
    values = [cell.settings | cell.conditions | cell.variants for cell in summary.cells]
    names = ("cfg_scale", "temperature", *summary.axes, *varying(values))
    return [{name: cell.get(name) for name in names} for cell in values]


def as_csv(rows: list[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    out = io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writerow({name: inert(name) for name in writer.fieldnames})
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    # Excel reads other scripts rightly only after a byte order mark.
    return out.getvalue() if out.getvalue().isascii() else "\ufeff" + out.getvalue()
