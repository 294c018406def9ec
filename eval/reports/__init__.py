"""The files that accompany `results.json`."""

from pathlib import Path

from audex_jax.common.files import write_whole
from audex_jax.options.presets import PRESET_FILE, write_preset
from audex_jax.options.schema import SCALARS
from eval.reports import heatmap, page
from eval.reports.spreadsheets import as_csv, cell_rows, utterance_rows
from eval.summary import Summary

PAGE_FILE = "report.html"


def write_all(folder: Path, summary: Summary) -> None:
    write_whole(folder / "cells.csv", as_csv(cell_rows(summary)))
    write_whole(folder / "utterances.csv", as_csv(utterance_rows(summary)))
    write_whole(folder / PAGE_FILE, page.report_html(summary, folder))
    write_whole(folder / "heatmap.png", heatmap.draw(summary, "cer").encoded(dpi=150))
    if len(summary.cells) > 1:
        verdict, leader = summary.verdict, summary.verdict.leader
        notes = {"model": summary.record["model"]["name"], "is_decisive": verdict.is_decisive}
        options = {name: value for name, value in leader.settings.items() if name in SCALARS}
        write_preset(folder / PRESET_FILE, options, cell=leader.label, **notes)
