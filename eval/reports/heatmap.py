"""One metric over the grid, as a picture."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from audex_jax.metrics import direction_of
from eval.analysis.cells import Cell
from eval.analysis.statistics import Estimate
from eval.analysis.summary import PERCENTAGES, Summary
from eval.labels import label_of
from eval.reports.scales import Scale

if TYPE_CHECKING:
    from audex_jax.common.figures import NotebookFigure

# Colours span at least this much of a rate, so that noise does not look like a finding.
MIN_SPAN = 0.02
MOST_LABELLED = 24  # rows or columns


@dataclass(frozen=True)
class HeatmapGrid:
    """The first numeric axis runs across, and all the others down."""

    scale: Scale
    columns: list[str]
    rows: list[str]
    estimates: dict[tuple[str, str], Estimate]  # by row and column
    shades: dict[tuple[str, str], float]  # from 0 for the best to 1


def lay_out(summary: Summary, metric: str) -> HeatmapGrid:
    (name, sign), cells = direction_of(metric), summary.cells
    scale = Scale.measured(name, cells)
    across = sorted(summary.axes, key=lambda axis: axis in cells[0].variants)[:1]

    def place(cell: Cell) -> tuple[str, str]:
        row = {axis: value for axis, value in cell.coordinates.items() if axis not in across}
        column = {axis: value for axis, value in cell.coordinates.items() if axis in across}
        return label_of(row) if row else "", label_of(column)

    estimates = {place(cell): cell.metrics[name] for cell in cells if name in cell.metrics}
    values, lows, highs = np.array(list(estimates.values())).T
    if name in PERCENTAGES:  # a broken setting would flatten all the rest on a linear scale
        levels, least_span = -sign * np.log(np.abs(values) + MIN_SPAN), 1.0
    else:
        levels, least_span = -sign * values, np.median(highs - lows) or 1e-30
    shades = (levels - levels.min()) / max(np.ptp(levels), least_span)
    rows, columns = (list(dict.fromkeys(own)) for own in zip(*map(place, cells), strict=True))
    return HeatmapGrid(
        scale, columns, rows, estimates, dict(zip(estimates, shades.tolist(), strict=True))
    )


def draw(summary: Summary, metric: str) -> "NotebookFigure":
    from audex_jax.common.figures import NotebookFigure  # slow to import

    layout = lay_out(summary, metric)
    rows, columns = ({own: n for n, own in enumerate(x)} for x in (layout.rows, layout.columns))
    width, height = min(len(columns), MOST_LABELLED), min(len(rows), MOST_LABELLED)
    margin = 0.6 + 0.08 * min(max(map(len, rows)), 80)
    figure = NotebookFigure(
        figsize=(margin + 0.6 + 1.5 * width, 0.9 + 0.75 * height), layout="constrained"
    )
    axes, shades = figure.subplots(), np.full((len(rows), len(columns)), np.nan)
    for (row, column), estimate in layout.estimates.items():
        shades[rows[row], columns[column]] = shade = layout.shades[row, column]
        if (height, width) == shades.shape:
            text = layout.scale.text(estimate).replace(" ", "\n", 1)
            colour = "white" if shade > 0.7 else "black"
            axes.text(columns[column], rows[row], text, ha="center", va="center", c=colour, size=9)
    edges = (np.arange(size + 1) - 0.5 for size in shades.shape[::-1])
    axes.pcolormesh(*edges, shades, cmap="OrRd", vmin=0, vmax=1.15)
    axes.invert_yaxis()
    for axis, labels in ((axes.xaxis, layout.columns), (axes.yaxis, layout.rows)):
        every = -(-len(labels) // MOST_LABELLED)
        axis.set_ticks(range(0, len(labels), every), labels[::every], parse_math=False)
    axes.set_title(f"{layout.scale.title} with 95% intervals", fontsize=11, parse_math=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure
