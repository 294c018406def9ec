"""The table of cells, and its forms for a terminal and for LaTeX."""

import re
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from eval.reports.scales import Scale, scales_of
from eval.summary import Cell, Summary


def heading(record: dict[str, Any]) -> str:
    chosen, seeds = record["set"], len(record["seeds"])
    return (
        f"{subject(record)} on {chosen['name']} ({chosen['sentences']} sentences, "
        f"{seeds} seed{'s' * (seeds > 1)}), judged by {record['judge']['name']}"
    )


def subject(record: dict[str, Any]) -> str:
    names = dict.fromkeys(own["name"] for own in record.get("systems", [record["model"]]))
    return ", ".join(names) if len(names) < 4 else f"{len(names)} systems"


def columns(summary: Summary) -> dict[str, list[str]]:
    cells = summary.cells
    scales = [Scale.of(name, cells) for name in summary.metrics]
    table = {"setting": [cell.label for cell in cells]}
    table |= {own.title: [own.text(cell.metrics.get(own.name)) for cell in cells] for own in scales}
    if len(cells) > 1:
        ranked = Scale.of(summary.verdict.metric, cells)
        table[f"{ranked.symbol} change"] = _changes(ranked, cells)
    if any(cell.discarded for cell in cells):
        table["takes discarded"] = [str(cell.discarded) for cell in cells]
    if any(cell.flags for cell in cells):
        table["flags"] = [
            ", ".join(f"{n} {flag}" for flag, n in cell.flags.items()) for cell in cells
        ]
    return table


def footnote(record: dict[str, Any]) -> str:
    note = "Brackets are 95% bootstrap intervals."
    note += f" Protocol {record['protocol']}, {record['averaging']}."
    if record["rtf"] is not None:
        note += (
            f" RTF {record['rtf']:.3f}, apart from {record['compile_seconds']:.1f} s of compiling."
        )
    return note


def as_text(summary: Summary) -> str:
    record, cells = summary.record, summary.cells
    lines = [heading(record), "", tabulate(columns(summary), "keys", disable_numparse=True), ""]
    lines += [footnote(record), *[str(summary.verdict)] * (len(cells) > 1)]
    if errors := [own["error"] for cell in cells for own in cell.utterances if own["error"]]:
        lines.append(
            f"{len(errors)} utterances failed, and stay in the score. The first: {errors[0]}"
        )
    lines += ["gate {name}: {status} - {reason}".format(**gate) for gate in record["gates"]]
    return "\n".join(lines)


def as_latex(summary: Summary, metrics: Sequence[str] | None, changes: bool) -> str:
    cells = summary.cells
    table = {"setting": [cell.label for cell in cells]}
    for scale in (
        scales_of(cells) if metrics is None else (Scale.measured(n, cells) for n in metrics)
    ):
        table[scale.title] = [scale.text(cell.metrics.get(scale.name)) for cell in cells]
        if changes:
            table[f"{scale.symbol} change"] = _changes(scale, cells)
    alignment = ["left", *["right"] * (len(table) - 1)]
    latex = tabulate(table, "keys", "latex_booktabs", disable_numparse=True, colalign=alignment)
    # After a line's end, LaTeX would read a label's first bracket or star as an option.
    return re.sub(r"(?m)^ ([\[*])", r" {\1}", re.sub(r"(?<=[ \[])-(?=\d)", "$-$", latex)) + "\n"


def _changes(scale: Scale, cells: Sequence[Cell]) -> list[str]:
    return [
        "baseline" if cell.is_baseline else scale.text(cell.changes.get(scale.name), "+")
        for cell in cells
    ]
