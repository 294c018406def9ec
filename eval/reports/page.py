"""One HTML page that needs no other file: the grid, then the worst utterances."""

import base64
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import jiwer

from audex_jax.audio.clips import read_audio
from audex_jax.audio.writing import encode_audio
from eval.protocols import protocol_named
from eval.reports import heatmap, table
from eval.summary import Cell, Verdict

WORST_SHOWN = 20

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


def summary_html(record: dict[str, Any], cells: Sequence[Cell], verdict: Verdict) -> str:
    return _TEMPLATES.get_template("summary.html").render(_summary(record, cells, verdict))


def report_html(
    record: dict[str, Any], cells: Sequence[Cell], verdict: Verdict, folder: Path
) -> str:
    return _TEMPLATES.get_template("report.html").render(
        _summary(record, cells, verdict),
        layout=heatmap.lay_out(cells),
        worst=_worst(record, cells, folder),
        settings=cells[record["baseline"]].settings,
    )


def _summary(record: dict[str, Any], cells: Sequence[Cell], verdict: Verdict) -> dict[str, Any]:
    columns = table.columns(cells)
    return {
        "record": record,
        "heading": table.heading(record),
        "headers": list(columns),
        "rows": list(zip(*columns.values(), strict=True)),
        "footnote": table.footnote(record),
        "verdict": verdict if len(cells) > 1 else None,
    }


def _worst(record: dict[str, Any], cells: Sequence[Cell], folder: Path) -> list[dict[str, Any]]:
    """The worst take of each sentence comes before any second take of one."""
    takes = [
        {"label": cell.label, "seed": run["seed"], **utterance}
        for cell in cells
        for run in cell.runs
        for utterance in run["utterances"]
    ]
    takes.sort(key=lambda take: (-take["metrics"]["cer"], not take["flags"]))
    firsts = {take["id"]: take for take in reversed(takes)}
    distinct = {(take["id"], take["transcript"]): take for take in reversed(takes)}
    takes = [take for take in takes if distinct[take["id"], take["transcript"]] is take]
    takes.sort(key=lambda take: (not take["metrics"]["cer"], firsts[take["id"]] is not take))
    shown = sorted(takes[:WORST_SHOWN], key=lambda take: -take["metrics"]["cer"])
    words = partial(protocol_named(record["protocol"]).words, language=record["set"]["language"])
    for take in shown:
        take["changes"] = list(_changes(words(take["text"]), words(take["transcript"])))
        take["wav"] = base64.b64encode(encode_audio(*read_audio(folder / take["audio"]))).decode()
    return shown


def _changes(wanted: list[str], heard: list[str]) -> Iterator[tuple[str, str]]:
    """Runs of words, each marked `same`, `missed` or `extra`."""
    for chunk in jiwer.process_words(" ".join(wanted), " ".join(heard)).alignments[0]:
        if words := wanted[chunk.ref_start_idx : chunk.ref_end_idx]:
            yield "same" if chunk.type == "equal" else "missed", " ".join(words)
        if chunk.type in ("substitute", "insert"):
            yield "extra", " ".join(heard[chunk.hyp_start_idx : chunk.hyp_end_idx])
