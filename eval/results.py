"""A finished evaluation: writing it, opening it, its views, and measuring it again."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from audex_jax import Whisper
from audex_jax.audio.clips import Audio
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.metrics.similarity import Embed
from audex_jax.synthesis.scorers import Listen
from eval import reports
from eval.analysis.cells import CellLike, index_of
from eval.analysis.comparison import CellDifference, compare_cells
from eval.analysis.criteria import updated_criteria
from eval.analysis.gates import check_gates
from eval.analysis.summary import Summary
from eval.records import Evaluation, Gate
from eval.reports import heatmap, page, pareto, spreadsheets, table
from eval.reports.comparison import Comparison
from eval.scoring.judges import judge_for
from eval.scoring.metrics import MetricsLike, measures_for, needs_reference
from eval.scoring.protocols import protocol_named
from eval.scoring.scorer import score
from eval.storage.folder import opened
from eval.storage.results_file import RESULTS_FILE, earlier_files, read_results
from eval.storage.reuse import StoredWork

if TYPE_CHECKING:
    from pandas import DataFrame

    from audex_jax.common.figures import NotebookFigure


class Results(Summary):
    """In a notebook it shows as a table. `record` is the content of `results.json`."""

    record: dict[str, Any]

    def __init__(self, evaluation: Evaluation, folder: Path, owner: object = None) -> None:
        """A temporary folder lasts as long as its `owner`."""
        super().__init__(evaluation)
        self.folder, self._owner = folder, owner

    @property
    def runs(self) -> list[dict[str, Any]]:
        """One for each cell and seed, as in `results.json`."""
        return self.record["runs"]

    @property
    def gates(self) -> list[Gate]:
        """Each has a `name`, a `status` and a `reason`."""
        return self.evaluation.gates

    @property
    def passed(self) -> bool:
        """Whether no gate failed."""
        return all(gate.status != "fail" for gate in self.gates)

    @property
    def exit_status(self) -> int:
        """1 if a gate failed that was asked for. `eval.cer` asks for them all."""
        criteria = self.evaluation.criteria
        required = {*criteria.required_gates, *criteria.rules}
        if criteria.max_cer is not None or "anchor" in required:  # it stands in for an anchor
            required.add("ceiling")
        return int(any(gate.status == "fail" and gate.name in required for gate in self.gates))

    @property
    def earlier(self) -> list["Results"]:
        """The results that this folder held before it was extended or rescored, oldest first."""
        return list(map(load_results, earlier_files(self.folder).values()))

    def compare(self, first: CellLike, second: CellLike, metric: str = "cer") -> CellDifference:
        """The cell `second` less the cell `first` in one `metric`, with its interval and p-value.

        Give each as a cell, its label, name or index, or a dict of its values. The p-value is
        adjusted as if `first` were the baseline of all the cells.
        """
        return compare_cells(self, first, second, metric)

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
        baseline: CellLike | None = None,
        max_cer: float | str | None = None,
        strict: bool | None = None,
        anchors: StrPath | None = None,
        reuse: bool = False,
        progress: bool = True,
    ) -> "Results":
        """Measure the stored audio again, with no model, and return the new results.

        The arguments are those of `eval.run`. What you leave out stays as it was, and `metrics`
        are added to those that were measured before.
        """
        evaluation = copy.deepcopy(self.evaluation)
        utterances, language = evaluation.utterances, evaluation.set.language
        protocol = protocol_named(protocol or evaluation.protocol).name
        measures = measures_for(metrics, similarity)
        criteria = updated_criteria(
            evaluation.criteria,
            evaluation.measures | measures,
            gates=gates,
            rank_by=rank_by,
            strict=strict,
            max_cer=max_cer,
            anchors=anchors,
        )
        baseline = index_of(self.cells, evaluation.baseline if baseline is None else baseline)
        has_reference = target_voice is not None or any(take.reference for take in utterances)
        if needs_reference(measures) and not has_reference:
            raise InputError("these results hold no reference clips; give one as target_voice")
        if target_voice is not None and not needs_reference(measures):
            raise InputError("target_voice is for the metric similarity; ask for that too")
        for measure in measures.values():
            measure.metric.prepare()
        listener = None if judge is None else judge_for(judge, language, None)
        if listener:
            listener.prepare()

        with opened(self.folder, reuse) as store:
            target = None if target_voice is None else store.put_reference(target_voice)
            for utterance in utterances:
                utterance.reference = target or utterance.reference
                if not store.has_clip(utterance.audio):
                    raise InputError(
                        f"{self.folder / utterance.audio} is missing or was changed; "
                        "run the evaluation again to speak it"
                    )
            shown = tqdm(utterances, "measuring", unit="clip", disable=not progress)
            score(shown, listener, measures, store, progress)
            measured = {name: measure.info for name, measure in measures.items()}
            redone = [*measured, "transcript"] if listener else measured
            evaluation = replace(
                evaluation,
                judge=listener.info if listener else evaluation.judge,
                protocol=protocol,
                measures=evaluation.measures | measured,
                reused={k: v for k, v in evaluation.reused.items() if k not in redone},
                target_voice=target or evaluation.target_voice,
                baseline=baseline,
                criteria=criteria,
            )
            return summarise_into(store, evaluation, self._owner)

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


def summarise_into(store: StoredWork, evaluation: Evaluation, owner: object) -> Results:
    """Count the errors, check the gates, and write the results into the store's folder."""
    protocol, utterances = protocol_named(evaluation.protocol), evaluation.utterances
    for utterance in utterances:
        protocol.score(utterance, evaluation.set.language)
    used = {key for utterance in utterances for key in utterance.provenance.values()}
    subject = (evaluation.model.name, evaluation.set.hash)
    anchors = [a for a in evaluation.criteria.anchors if (a.model, a.set) == subject]
    evaluation = replace(
        evaluation,
        provenance={key: value for key, value in store.provenance.items() if key in used},
        reused=evaluation.reused | store.reused,
        criteria=replace(evaluation.criteria, anchors=anchors),
    )
    results = Results(evaluation, store.folder, owner)
    results.evaluation = replace(evaluation, gates=check_gates(results))
    results.record = reports.write_all(store.folder, results)
    return results


def load_results(folder: StrPath) -> Results:
    """Open a results folder, or its `results.json`."""
    path = Path(folder).expanduser()
    file = path / RESULTS_FILE if path.is_dir() else path
    evaluation, record = read_results(file)
    try:
        results = Results(evaluation, file.parent)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: {error!r}") from None
    results.record = record
    return results


def difference_between(first: Results | StrPath, second: Results | StrPath) -> Comparison:
    """The paired differences of `second` less `first`, which are results or their folders."""
    sides = (side if isinstance(side, Results) else load_results(side) for side in (first, second))
    return Comparison(*sides)
