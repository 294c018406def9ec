"""The table of the differences between two evaluations."""

from tabulate import tabulate

from eval.analysis.comparison import CellPair, compare_evaluations, shared_metrics
from eval.analysis.summary import Summary, sensitivity_in_words
from eval.reports.scales import Scale, p_text
from eval.reports.table import reuse_notes


class Comparison(list[CellPair]):
    def __init__(self, first: Summary, second: Summary) -> None:
        super().__init__(compare_evaluations(first, second))
        self._names = shared_metrics(first, second)
        self._notes = [
            f"{name} is left out: it is not known to be the same metric in both."
            for name in first.metrics
            if name in second.metrics and name not in self._names
        ]
        self._notes += reuse_notes(first.evaluation) + reuse_notes(second.evaluation)
        fewer, more = sorted(len(side.evaluation.seeds) for side in (first, second))
        if fewer < more:
            self._notes.append(
                f"A change takes {fewer} of the {more} seeds, as both sides have that many."
            )

    def __repr__(self) -> str:
        table = {
            "setting": [" / ".join(dict.fromkeys((p.first.label, p.second.label))) for p in self],
            "first CER %": [f"{100 * pair.first.cer.value:.2f}" for pair in self],
            "second CER %": [f"{100 * pair.second.cer.value:.2f}" for pair in self],
        }
        for name in self._names:
            scale = Scale.of(name, [pair.first for pair in self])
            changes = [scale.text(pair.changes.get(name), "+") for pair in self]
            table[f"{scale.symbol} change"] = changes
        table["p of CER"] = [p_text(pair.differences["cer"].p_value) for pair in self]
        table[""] = [pair.verdict for pair in self]
        lines = [tabulate(table, "keys", disable_numparse=True), *self._notes]
        gaps = [pair.differences["cer"] for pair in self]
        if undecided := [gap for gap in gaps if not gap.is_significant]:
            least_sensitive = max(undecided, key=lambda gap: gap.detectable or 0)
            lines.append(sensitivity_in_words("cer", least_sensitive))
        return "\n".join(lines)
