"""One metric against another, with the cells that no other beats on both."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from audex_jax.common.errors import InputError
from audex_jax.metrics import direction_of
from eval.analysis.summary import Summary
from eval.reports.scales import Scale

if TYPE_CHECKING:
    from audex_jax.common.figures import NotebookFigure

MOST_LABELLED = 12  # with more cells, only the front is labelled


def front(merits: Float[np.ndarray, "N 2"]) -> list[int]:
    """The indices that are not dominated, where higher is better, by falling first merit."""
    kept: list[int] = []
    for index in np.lexsort(-merits.T[::-1]).tolist():
        last = merits[kept[-1]] if kept else None
        if last is None or merits[index, 1] > last[1] or (merits[index] == last).all():
            kept.append(index)
    return kept


def draw(summary: Summary, x: str, y: str) -> "NotebookFigure":
    from audex_jax.common.figures import NotebookFigure  # slow to import

    names, signs = (
        [direction_of(own)[0] for own in (x, y)],
        [direction_of(own)[1] for own in (x, y)],
    )
    scales = [Scale.measured(name, summary.cells) for name in names]
    if not (cells := [own for own in summary.cells if set(names) <= set(own.metrics)]):
        raise InputError(f"no cell has both {' and '.join(names)}")
    figures = np.array([[cell.metrics[name] for name in names] for cell in cells])
    values, lows, highs = figures.transpose(2, 0, 1) * [own.factor for own in scales]
    best = front(values * signs)

    figure = NotebookFigure(figsize=(6, 4.2), layout="constrained")
    axes = figure.subplots()
    across, up = np.stack([values - lows, highs - values]).clip(0).transpose(2, 0, 1)
    axes.errorbar(
        values[:, 0], values[:, 1], yerr=up, xerr=across, fmt="o", color="0.5", ecolor="0.85", ms=4
    )
    axes.plot(*values[best].T, "o-", color="C3", zorder=3, label="Pareto front")
    labels: dict[tuple[float, float], list[str]] = {}
    for index in range(len(cells)) if len(cells) <= MOST_LABELLED else best:
        labels.setdefault(tuple(values[index]), []).append(cells[index].label)
    for point, own in labels.items():
        text = own[0] + f" and {len(own) - 1} more" * (len(own) > 1)
        is_right = point[0] > np.mean(axes.get_xlim())
        place: dict[str, Any] = {
            "xytext": (-5 if is_right else 5, 5),
            "ha": "right" if is_right else "left",
        }
        axes.annotate(text, point, textcoords="offset points", size=7, parse_math=False, **place)
    for axis, scale, sign in zip((axes.xaxis, axes.yaxis), scales, signs, strict=True):
        better = "higher" if sign > 0 else "lower"
        axis.set_label_text(f"{scale.title} ({better} is better)", parse_math=False)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
