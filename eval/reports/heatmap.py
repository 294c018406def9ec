"""The cells' CER as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from eval.summary import Cell, label_of, varying

if TYPE_CHECKING:
    from audex_jax.common.figures import NotebookFigure

# Colours span at least this much CER, so that noise does not look like a finding.
MIN_SPAN = 0.02


@dataclass(frozen=True)
class Layout:
    """The first option that varies runs across, and all the others down."""

    columns: list[str]
    rows: list[str]
    cells: dict[tuple[str, str], Cell]  # by row and column
    shades: dict[tuple[str, str], float]  # from 0 for the best to 1


def lay_out(cells: Sequence[Cell]) -> Layout:
    names = varying([cell.settings for cell in cells])
    across, down = names[:1], names[1:]

    def place(cell: Cell) -> tuple[str, str]:
        return label_of(cell.settings, down) if down else "", label_of(cell.settings, across)

    placed = {place(cell): cell for cell in cells}
    # A broken setting would flatten all the rest on a linear scale.
    levels = np.log(np.array([cell.cer.value for cell in cells]) + MIN_SPAN)
    shades = (levels - levels.min()) / max(np.ptp(levels), 1)
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*placed, strict=True))
    return Layout(columns, rows, placed, dict(zip(placed, shades.tolist(), strict=True)))


def draw(cells: Sequence[Cell]) -> "NotebookFigure":
    from audex_jax.common.figures import NotebookFigure  # slow to import

    layout = lay_out(cells)
    size = (2 + 1.4 * len(layout.columns), 0.9 + 0.75 * len(layout.rows))
    figure = NotebookFigure(figsize=size, layout="constrained")
    axes = figure.subplots()
    shades = [
        [layout.shades.get((row, column), np.nan) for column in layout.columns]
        for row in layout.rows
    ]
    axes.imshow(shades, cmap="OrRd", vmin=0, vmax=1.15, aspect="auto")
    for (row, column), cell in layout.cells.items():
        text = cell.cer.percent().replace(" ", "\n", 1)
        at = (layout.columns.index(column), layout.rows.index(row))
        colour = "white" if layout.shades[row, column] > 0.7 else "black"
        axes.text(*at, text, ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks(range(len(layout.columns)), layout.columns)
    axes.set_yticks(range(len(layout.rows)), layout.rows)
    axes.set_title("CER % with 95% intervals", fontsize=11)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure
