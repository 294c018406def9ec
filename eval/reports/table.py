"""The table of cells, and its form for a terminal."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from eval.statistics import Estimate
from eval.summary import Cell, Verdict


def heading(record: dict[str, Any]) -> str:
    chosen, seeds = record["set"], len(record["seeds"])
    return (
        f"{record['model']['name']} on {chosen['name']} ({chosen['sentences']} sentences, "
        f"{seeds} seed{'s' * (seeds > 1)}), judged by {record['judge']['name']}"
    )


def columns(cells: Sequence[Cell]) -> dict[str, list[str]]:
    def change(estimate: Estimate | None) -> str:
        return estimate.percent("+") if estimate else "baseline"

    table = {
        "setting": [cell.label for cell in cells],
        "CER %": [cell.cer.percent() for cell in cells],
        "WER %": [cell.wer.percent() for cell in cells],
    }
    if len(cells) > 1:
        table["CER change"] = [change(cell.cer_change) for cell in cells]
    if cells[0].similarity is not None:
        table["similarity"] = [f"{cell.similarity:.3f}" for cell in cells]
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


def as_text(record: dict[str, Any], cells: Sequence[Cell], verdict: Verdict) -> str:
    lines = [heading(record), "", tabulate(columns(cells), "keys", disable_numparse=True), ""]
    lines += [footnote(record), *[str(verdict)] * (len(cells) > 1)]
    if errors := [own["error"] for cell in cells for own in cell.utterances if own["error"]]:
        lines.append(
            f"{len(errors)} utterances failed, and stay in the score. The first: {errors[0]}"
        )
    lines += ["gate {name}: {status} - {reason}".format(**gate) for gate in record["gates"]]
    return "\n".join(lines)
