"""The table of cells, and its forms for a terminal and for LaTeX."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from audex_jax.metrics import direction_of
from eval.analysis.cells import Cell
from eval.analysis.summary import Summary
from eval.labels import label_of, varying
from eval.records import Evaluation
from eval.reports.scales import Scale, p_text, scales_of
from eval.scoring.protocols import EDIT_KINDS, protocol_named

Table = dict[str, list[str]]  # its columns, by their titles


def heading(evaluation: Evaluation) -> str:
    sentences, seeds = evaluation.set, len(evaluation.seeds)
    return (
        f"{subject(evaluation)} on {sentences.name} ({sentences.sentences} sentences, "
        f"{seeds} seed{'s' if seeds > 1 else ''}), judged by {evaluation.judge.name}"
    )


def subject(evaluation: Evaluation) -> str:
    names = dict.fromkeys(cell.system.name for cell in evaluation.cells)
    return ", ".join(names) if len(names) < 4 else f"{len(names)} systems"


def columns(summary: Summary) -> Table:
    cells = summary.cells
    table = _settings(cells)
    for scale in (Scale.of(name, cells) for name in summary.metrics):
        table[scale.title] = [scale.text(cell.metrics.get(scale.name)) for cell in cells]
    if len(cells) > 1:
        ranked_by, _ = direction_of(summary.evaluation.criteria.rank_by)
        table |= _changes(Scale.of(ranked_by, cells), cells)
    if cells[0].edit_rates:
        rates = ([100 * cell.edit_rates[f"char_{kind}"] for kind in EDIT_KINDS] for cell in cells)
        table["sub/del/ins %"] = ["{:.1f}/{:.1f}/{:.1f}".format(*rate) for rate in rates]
    table["CER>50%"] = [f"{cell.share_above_50:.1%}" for cell in cells]
    discarded = [sum(not t["is_kept"] for u in cell.utterances for t in u.takes) for cell in cells]
    if any(discarded):
        table["takes discarded"] = list(map(str, discarded))
    flags = [", ".join(f"{count} {flag}" for flag, count in cell.flags.items()) for cell in cells]
    if any(flags):
        table["flags"] = flags
    return table


def notes(summary: Summary) -> list[str]:
    """The method, and whatever else a reader of the table must know."""
    evaluation, utterances = summary.evaluation, summary.evaluation.utterances
    method = "Brackets are 95% intervals."
    if len(summary.cells) > 1:
        method += " Changes are paired, and p is adjusted for the number of cells."
    method += f" Protocol {evaluation.protocol}, {protocol_named(evaluation.protocol).averaging}."
    if evaluation.rtf is not None:
        compiling = f"{evaluation.compile_seconds:.1f} s of compiling"
        method += f" RTF {evaluation.rtf:.3f}, apart from {compiling}."
    lines = [method, *reuse_notes(evaluation)]
    for name in evaluation.measures:
        if missing := sum(name not in utterance.metrics for utterance in utterances):
            lines.append(f"{missing} utterances have no {name}; give that metric again for them.")
    if errors := [utterance.error for utterance in utterances if utterance.error]:
        failed = f"{len(errors)} utterances failed, and stay in the score."
        lines.append(f"{failed} The first: {errors[0]}")
    return lines


def reuse_notes(evaluation: Evaluation) -> list[str]:
    nouns = {"audio": "clips", "transcript": "transcripts"}
    return [
        f"Reused {nouns.get(name, f'values of {name}')} were made with {', '.join(changes)}."
        for name, changes in evaluation.reused.items()
    ]


def as_text(summary: Summary) -> str:
    table = tabulate(columns(summary), "keys", disable_numparse=True)
    lines = [heading(summary.evaluation), "", table, "", *notes(summary)]
    if len(summary.cells) > 1:
        lines.append(str(summary.verdict))
    lines += [f"gate {g.name}: {g.status} - {g.reason}" for g in summary.evaluation.gates]
    return "\n".join(lines)


def as_latex(summary: Summary, metrics: Sequence[str] | None, changes: bool) -> str:
    cells = summary.cells
    table = _settings(cells)
    alignment = ["left"] * len(table)
    scales = scales_of(cells) if metrics is None else [Scale.measured(n, cells) for n in metrics]
    for scale in scales:
        table[scale.title] = [scale.text(cell.metrics.get(scale.name)) for cell in cells]
        if changes:
            table |= _changes(scale, cells)
    alignment += ["right"] * (len(table) - len(alignment))
    latex = tabulate(table, "keys", "latex_booktabs", disable_numparse=True, colalign=alignment)
    # After a line's end, LaTeX would read a label's first bracket or star as an option.
    return re.sub(r"(?m)^ ([\[*])", r" {\1}", re.sub(r"(?<=[ \[])-(?=\d)", "$-$", latex)) + "\n"


def _settings(cells: Sequence[Cell]) -> Table:
    """Each cell's label, and the options that differ although its label does not show them."""
    values = [cell.settings | cell.conditions for cell in cells]
    differing = varying(values)
    unlabelled = [
        {name: options[name] for name in differing if name in options.keys() - cell.coordinates}
        for cell, options in zip(cells, values, strict=True)
    ]
    table = {"setting": [cell.label for cell in cells]}
    if any(unlabelled):
        table["with"] = [label_of(options) if options else "" for options in unlabelled]
    return table


def _changes(scale: Scale, cells: Sequence[Cell]) -> Table:
    changes = [
        "baseline" if cell.is_baseline else scale.text(cell.changes.get(scale.name), "+")
        for cell in cells
    ]
    p_values = [p_text(cell.p_values.get(scale.name)) for cell in cells]
    return {f"{scale.symbol} change": changes, f"{scale.symbol} p": p_values}
