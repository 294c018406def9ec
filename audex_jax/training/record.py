"""A run's folder: what it is for, and its figures so far."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from audex_jax.checkpoint.saving.adapters import RECORD as FILE
from audex_jax.common.files import (
    check_format,
    check_holds_no_other_files,
    check_resumable,
    remove_partial_files,
    write_json,
    write_whole,
)
from audex_jax.common.hosts import is_leader
from audex_jax.common.text_files import read_json

if TYPE_CHECKING:
    from audex_jax.common.figures import NotebookFigure

FORMAT = 1
PLOT = "loss.png"
# From each figure that is kept to its key in the file.
CURVES = {
    "loss": "losses",
    "validation/loss": "validation_losses",
    "validation/cer": "validation_cers",
    "reward": "rewards",
    "validation/reward": "validation_rewards",
    "lowest_reward": "lowest_rewards",
}


class RunRecord:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Read what `folder` holds, which must not be other work."""
        self._folder, self._header = folder, dict(identity)
        earlier = {}
        if (file := folder / FILE).exists():
            check_format(earlier := read_json(file), FORMAT, file, "a training run")
            check_resumable(folder, earlier, identity, "a run")
            self._header["base_adapter"] = earlier.get("base_adapter")
        else:
            check_holds_no_other_files(folder)
        self.curves: dict[str, dict[int, float]] = {
            key: {int(step): value for step, value in earlier.get(key, {}).items()}
            for key in CURVES.values()
        }

    def begin(self, base_adapter: Path | None) -> None:
        self._header["base_adapter"] = base_adapter and str(base_adapter)
        remove_partial_files(self._folder)
        self.save()

    def add(self, step: int, figures: dict[str, float]) -> None:
        for name in figures.keys() & CURVES.keys():
            self.curves[CURVES[name]][step] = figures[name]

    def save(self) -> None:
        if not is_leader():
            return
        write_json(self._folder / FILE, {"format": FORMAT, **self._header, **self.curves})
        name = "reward" if self.curves["rewards"] else "loss"
        curves = {own: self.curves[CURVES[own]] for own in (name, f"validation/{name}")}
        if curves[name]:
            write_whole(self._folder / PLOT, plot_curves(curves).encoded(dpi=120))


def plot_curves(curves: dict[str, dict[int, float]]) -> "NotebookFigure":
    """Of one figure, in training and then in validation."""
    from audex_jax.common.figures import NotebookFigure  # slow to import

    (name, training), (_, validation) = curves.items()
    figure = NotebookFigure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(training), list(training.values()), linewidth=1, label="training")
    if validation:
        axes.plot(list(validation), list(validation.values()), "o-", label="validation")
    is_positive = name == "loss" and min(training.values(), default=0) > 0
    axes.set(xlabel="step", ylabel=name, yscale="log" if is_positive else "linear")
    axes.legend(frameon=False)
    return figure
