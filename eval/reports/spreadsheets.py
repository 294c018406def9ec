"""Results as CSV, in which a text can never be taken for a formula."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from eval.statistics import Estimate
from eval.summary import Cell, varying

FORMULA_STARTS = ("=", "+", "-", "@")


def cells_csv(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> dict[str, Any]:
        figures: dict[str, float | str] = {}
        for name in ("cer", "wer", "cer_change", "wer_change"):
            estimate: Estimate | None = getattr(cell, name)
            columns = (name, f"{name}_low", f"{name}_high")
            figures |= dict(zip(columns, estimate or ("", "", ""), strict=True))
        flagged = sum(bool(utterance["flags"]) for utterance in cell.utterances)
        counts = {"utterances": len(cell.utterances), "flagged": flagged}
        return _settings(cell, cells) | figures | counts | {"similarity": cell.similarity}

    return _csv(list(map(row, cells)))


def utterances_csv(cells: Sequence[Cell]) -> str:
    return _csv(
        [
            {
                **_settings(cell, cells),
                "seed": run["seed"],
                **{name: utterance[name] for name in ("id", "text", "transcript", "stop_reason")},
                "flags": " ".join(utterance["flags"]),
                "takes": len(utterance["takes"]),
                **utterance["metrics"],
                "audio": utterance["audio"],
            }
            for cell in cells
            for run in cell.runs
            for utterance in run["utterances"]
        ]
    )


def _settings(cell: Cell, cells: Sequence[Cell]) -> dict[str, Any]:
    names = ("cfg_scale", "temperature", *varying([other.settings for other in cells]))
    return {name: cell.settings.get(name) for name in names}


def _csv(rows: list[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    out = io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    # Excel reads other scripts rightly only after a byte order mark.
    return out.getvalue() if out.getvalue().isascii() else "\ufeff" + out.getvalue()
