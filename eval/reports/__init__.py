"""The files that present an evaluation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from audex_jax.common.files import write_whole
from audex_jax.options.presets import PRESET_FILE, write_preset
from audex_jax.options.schema import SCALARS
from eval.analysis.summary import Summary
from eval.reports import heatmap, page
from eval.reports.record import build_record
from eval.reports.spreadsheets import as_csv, cell_rows, utterance_rows
from eval.storage.folder import CELLS_FILE, UTTERANCES_FILE
from eval.storage.results_file import write_results

PAGE_FILE = "report.html"
HEATMAP_FILE = "heatmap.png"


def write_all(folder: Path, summary: Summary) -> dict[str, Any]:
    """Write `results.json` and its companions, and return its content."""
    record = build_record(summary)
    write_results(folder, record)
    write_whole(folder / CELLS_FILE, as_csv(cell_rows(summary)))
    write_whole(folder / UTTERANCES_FILE, as_csv(utterance_rows(summary)))
    write_whole(folder / PAGE_FILE, page.report_html(summary, folder))
    write_whole(folder / HEATMAP_FILE, heatmap.draw(summary, "cer").encoded(dpi=150))
    if len(summary.cells) > 1:
        _write_leaders_preset(folder / PRESET_FILE, summary)
    return record


def _write_leaders_preset(file: Path, summary: Summary) -> None:
    """Write the preset that speaks as the leading cell did, unless another system leads."""
    leader = summary.verdict.leader
    if leader.preset is None:
        return
    numbers = {name: value for name, value in leader.settings.items() if name in SCALARS}
    extra_args = {name: value for name, value in leader.settings.items() if name not in SCALARS}
    preset = replace(leader.preset, options=numbers | leader.preset.options, extra_args=extra_args)
    is_decisive = summary.verdict.is_decisive
    write_preset(file, preset, cell=leader.label, model=leader.system.name, is_decisive=is_decisive)
