"""Plotting a run's curves."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from audex_jax.common.figures import NotebookFigure

Curve = dict[int, float]  # a metric by step


def plot_curves(metric: str, training: Curve, validation: Curve) -> "NotebookFigure":
    """Plot the `metric` of this name against the step, in training and in validation."""
    from audex_jax.common.figures import NotebookFigure  # slow to import

    figure = NotebookFigure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(training.keys()), list(training.values()), linewidth=1, label="training")
    if validation:
        axes.plot(list(validation.keys()), list(validation.values()), "o-", label="validation")
    is_positive_loss = metric == "loss" and min(training.values(), default=0) > 0
    axes.set(xlabel="step", ylabel=metric, yscale="log" if is_positive_loss else "linear")
    axes.legend(frameon=False)
    return figure
