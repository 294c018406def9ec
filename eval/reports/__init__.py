"""The files that accompany `results.json`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from audex_jax.common.files import write_whole
from audex_jax.options.presets import PRESET_FILE, write_preset
from eval.journal import file_stems
from eval.reports import heatmap, page, spreadsheets
from eval.sets import SentenceSet
from eval.summary import Cell, Verdict

PAGE_FILE = "report.html"


def figures(cell: Cell) -> dict[str, Any]:
    estimates = {name: getattr(cell, name) for name in ("cer", "wer", "cer_change", "wer_change")}
    return {
        "label": cell.label,
        "settings": cell.settings,
        **{name: estimate and estimate._asdict() for name, estimate in estimates.items()},
        "similarity": cell.similarity,
        "flags": dict(cell.flags),
    }


def write_all(
    folder: Path,
    record: dict[str, Any],
    cells: Sequence[Cell],
    verdict: Verdict,
    chosen: SentenceSet,
) -> None:
    write_whole(folder / "cells.csv", spreadsheets.cells_csv(cells))
    write_whole(folder / "utterances.csv", spreadsheets.utterances_csv(cells))
    write_whole(folder / PAGE_FILE, page.report_html(record, cells, verdict, folder))
    write_whole(folder / "sentences.lst", _seed_tts_list(chosen))
    write_whole(folder / "heatmap.png", heatmap.draw(cells).png(dpi=150))
    if len(cells) > 1:
        notes = {"model": record["model"]["name"], "is_decisive": verdict.is_decisive}
        write_preset(folder / PRESET_FILE, verdict.lowest.settings, **notes)


def _seed_tts_list(chosen: SentenceSet) -> str:
    """The list that seed-tts-eval's scorer takes, with the ids that the WAVs are named by."""
    lines, stems = [], file_stems([sentence.id for sentence in chosen.sentences])
    for stem, row in zip(stems, chosen.sentences, strict=True):
        clip = row.ref_audio
        reference = [row.ref_text or "", str(clip.resolve())] if isinstance(clip, Path) else []
        fields = (re.sub(r"[|\r\n]+", " ", field) for field in (stem, *reference, row.text))
        lines.append("|".join(fields) + "\n")
    return "".join(lines)
