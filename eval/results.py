"""A finished evaluation: its `results.json`, the views of it, and measuring it again."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audex_jax import Whisper
from audex_jax.audio.clips import Audio
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, locked_folder
from audex_jax.common.text_files import read_json
from audex_jax.metrics.similarity import Embed
from audex_jax.synthesis.scorers import Listen
from eval.conclusion import FORMAT, Criteria, conclude, earlier_files
from eval.gates import Gate
from eval.journal import RESULTS_FILE, Journal
from eval.judges import judge_for
from eval.measures import Measures, MetricsLike
from eval.reports import heatmap, page, pareto, spreadsheets, table
from eval.summary import Summary

if TYPE_CHECKING:
    from pandas import DataFrame

    from audex_jax.common.figures import NotebookFigure


class Results(Summary):
    """In a notebook it shows as a table. `record` is the content of `results.json`."""

    def __init__(self, record: dict[str, Any], folder: Path, owner: object = None) -> None:
        """A temporary folder lasts as long as its `owner`."""
        super().__init__(record)
        self.folder, self._owner = folder, owner

    @property
    def gates(self) -> list[Gate]:
        """Each has a `name`, a `status` and a `reason`."""
        return [Gate(gate["name"], gate["status"], gate["reason"]) for gate in self.record["gates"]]

    @property
    def rules(self) -> list[str]:
        """The gates that were asked for by `gates`."""
        return self.record.get("rules", [])

    @property
    def passed(self) -> bool:
        """Whether no gate failed."""
        return all(gate.status != "fail" for gate in self.gates)

    @property
    def earlier(self) -> list["Results"]:
        """The results that this folder held before it was extended or rescored, oldest first."""
        return list(map(load_results, earlier_files(self.folder)))

    def rescore(
        self,
        *,
        judge: StrPath | Whisper | Listen | None = None,
        protocol: str | None = None,
        metrics: MetricsLike = None,
        gates: Iterable[str] | None = None,
        rank_by: str | None = None,
        similarity: StrPath | Embed | None = None,
        target_voice: Audio | None = None,
        strict: bool | None = None,
        anchors: StrPath | None = None,
        progress: bool = True,
    ) -> "Results":
        """Measure the stored audio again, with no model, and return the new results.

        The arguments are those of `eval.run`. What you leave out stays as it was, and `metrics`
        are added to those that were measured before.
        """
        record = copy.deepcopy(self.record)
        listener = None if judge is None else judge_for(judge, record["set"]["language"], None)
        measures = Measures.of(listener, metrics, similarity)
        criteria = Criteria.of(
            [*self.metrics, *measures.metrics],
            protocol or record["protocol"],
            self.rules if gates is None else gates,
            rank_by or record.get("rank_by", "cer"),
            record.get("strict", False) if strict is None else strict,
            anchors,
        )
        if target_voice is not None and not measures.needs_reference:
            raise InputError("target_voice is for the metric similarity; ask for that too")
        with locked_folder(self.folder, "evaluation"):
            utterances = [own for run in record["runs"] for own in run["utterances"]]
            measures.measure_again(Journal(self.folder), utterances, target_voice, progress)
            record = conclude(record | measures.described(record), criteria, self.folder)
        return Results(record, self.folder, self._owner)

    def to_pandas(self, rows: str = "utterances") -> "DataFrame":
        """A data frame whose `rows` are the `utterances`, or the `cells` with their intervals."""
        import pandas  # slow to import

        makers = {"utterances": spreadsheets.utterance_rows, "cells": spreadsheets.cell_rows}
        if rows not in makers:
            raise InputError(f"rows should be utterances or cells, not {rows!r:.40}")
        frame = pandas.DataFrame(makers[rows](self))
        return frame.astype({name: float for name in self.metrics if name in frame})

    def to_latex(self, metrics: Sequence[str] | None = None, *, changes: bool = False) -> str:
        """A booktabs table of these `metrics`, or of all, with their paired `changes` if asked."""
        return table.as_latex(self, [metrics] if isinstance(metrics, str) else metrics, changes)

    def heatmap(self, metric: str = "cer") -> "NotebookFigure":
        """One `metric` over the grid, as a matplotlib figure. Darker is worse."""
        return heatmap.draw(self, metric)

    def plot(self, x: str, y: str = "cer") -> "NotebookFigure":
        """The metric `y` against `x` with the Pareto front, as a matplotlib figure.

        A leading `-` or `+` on a name says that lower or higher is better, as in `rank_by`.
        """
        return pareto.draw(self, x, y)

    def __str__(self) -> str:
        return table.as_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.summary_html(self)


def load_results(folder: StrPath) -> Results:
    """Open a results folder, or its `results.json`."""
    path = Path(folder).expanduser()
    file = path / RESULTS_FILE if path.is_dir() else path
    check_format(record := read_json(file), FORMAT, file, "an evaluation's results")
    try:
        return Results(record, file.parent)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error!r}") from None
