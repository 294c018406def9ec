"""A finished evaluation: its `results.json`, and the views of it."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format
from audex_jax.common.text_files import read_json
from eval.gates import Gate
from eval.journal import RESULTS_FILE
from eval.reports import heatmap, page, table
from eval.summary import Cell, Verdict, gather, verdict_on

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


class Results:
    """In a notebook it shows as a table. `record` is the content of `results.json`."""

    def __init__(self, record: dict[str, Any], folder: Path) -> None:
        self.record, self.folder = record, folder
        self.cells: list[Cell] = gather(record)

    @property
    def runs(self) -> list[dict[str, Any]]:
        """One for each cell and seed."""
        return self.record["runs"]

    @property
    def baseline(self) -> Cell:
        """The cell that the others are compared with."""
        return self.cells[self.record["baseline"]]

    @cached_property
    def verdict(self) -> Verdict:
        return verdict_on(self.cells)

    @property
    def best(self) -> Cell | None:
        """The cell that beats all others, or None if the data cannot tell."""
        return self.verdict.lowest if self.verdict.is_decisive else None

    @property
    def gates(self) -> list[Gate]:
        """Each has a `name`, a `status` and a `reason`."""
        return [Gate(gate["name"], gate["status"], gate["reason"]) for gate in self.record["gates"]]

    @property
    def passed(self) -> bool:
        """Whether no gate failed."""
        return all(gate.status != "fail" for gate in self.gates)

    def heatmap(self) -> "Figure":
        """The cells' CER, as a matplotlib figure."""
        return heatmap.draw(self.cells)

    def __str__(self) -> str:
        return table.as_text(self.record, self.cells, self.verdict)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.summary_html(self.record, self.cells, self.verdict)


def load_results(folder: StrPath) -> Results:
    """Open a results folder, or its `results.json`."""
    path = Path(folder).expanduser()
    file = path / RESULTS_FILE if path.is_dir() else path
    check_format(record := read_json(file), FORMAT, file, "an evaluation's results")
    try:
        return Results(record, file.parent)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error!r}") from None
