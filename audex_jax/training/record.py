"""A run's folder: what it is for, and its losses so far."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import check_format, check_resumable, write_json, write_whole
from audex_jax.common.text_files import read_json

if TYPE_CHECKING:
    from audex_jax.common.figures import NotebookFigure

FORMAT = 1
FILE, PLOT = "training.json", "loss.png"


class Record:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Start or resume in `folder`, which must not hold other work."""
        self._folder, self._identity = folder, identity
        self.losses: dict[int, float] = {}
        self.validation_losses: dict[int, float] = {}
        if not (file := folder / FILE).exists():
            if any(not entry.name.startswith(".") for entry in folder.iterdir()):
                raise InputError(f"{folder} holds other files; choose a new folder")
            self.save()
            return
        check_format(earlier := read_json(file), FORMAT, file, "a training run")
        check_resumable(folder, earlier, identity, "a run")
        for name in ("losses", "validation_losses"):
            getattr(self, name).update({int(step): loss for step, loss in earlier[name].items()})

    def save(self) -> None:
        curves = {"losses": self.losses, "validation_losses": self.validation_losses}
        write_json(self._folder / FILE, {"format": FORMAT, **self._identity, **curves})

    def save_plot(self) -> None:
        figure = plot_losses(self.losses, self.validation_losses)
        write_whole(self._folder / PLOT, figure.encoded(dpi=120))


def plot_losses(losses: dict[int, float], validation_losses: dict[int, float]) -> "NotebookFigure":
    from audex_jax.common.figures import NotebookFigure  # slow to import

    figure = NotebookFigure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(losses), list(losses.values()), linewidth=1, label="training")
    if validation_losses:
        axes.plot(*zip(*validation_losses.items(), strict=True), "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss per row", yscale="log")
    axes.legend(frameon=False)
    return figure
