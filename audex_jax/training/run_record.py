"""A run's `training.json`: what the run is for, and its metrics so far."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from audex_jax.checkpoint.saving import adapters
from audex_jax.common.files import (
    check_format,
    check_holds_no_other_files,
    check_resumable,
    write_json,
    write_whole,
)
from audex_jax.common.hosts import is_leader
from audex_jax.common.text_files import read_json
from audex_jax.training.migrations import upgrade_run_record
from audex_jax.training.plots import Curve, plot_curves

FORMAT = 1
PLOT_FILE = "loss.png"
# The metrics that are stored, each with its field in `History`, which is also its key in the file.
CURVE_BY_METRIC = {
    "loss": "losses",
    "validation/loss": "validation_losses",
    "validation/cer": "validation_cers",
    "reward": "rewards",
    "validation/reward": "validation_rewards",
    "lowest_reward": "lowest_rewards",
}


@dataclass
class History:
    """A run's metrics by step."""

    losses: Curve = field(default_factory=dict)
    validation_losses: Curve = field(default_factory=dict)
    validation_cers: Curve = field(default_factory=dict)
    rewards: Curve = field(default_factory=dict)
    validation_rewards: Curve = field(default_factory=dict)
    lowest_rewards: Curve = field(default_factory=dict)  # what a failed take got

    def add(self, step: int, metrics: dict[str, float]) -> None:
        """Add those of `metrics` that have a curve."""
        for metric, curve_name in CURVE_BY_METRIC.items():
            if metric in metrics:
                getattr(self, curve_name)[step] = metrics[metric]


@dataclass
class RunRecord:
    """The content of a run's `training.json`."""

    folder: Path
    identity: dict[str, Any]  # all that decides the result; a run is resumed only under the same
    base_adapter: Path | None  # the full fine-tuning that the run starts from
    base_fingerprint: str | None = None  # by which a checkpoint refuses another base
    history: History = field(default_factory=History)

    def resume(self, fingerprints: Sequence[str]) -> None:
        """Take the history from the folder, which must be empty or hold this very run.

        `fingerprints` are those of the model that the run starts from.
        """
        file = self.folder / adapters.RECORD
        if not file.exists():
            check_holds_no_other_files(self.folder)
            return
        stored = read_json(file)
        check_format(stored, FORMAT, file, "a training run")
        stored = upgrade_run_record(stored, CURVE_BY_METRIC.values(), fingerprints)
        check_resumable(self.folder, stored, self.identity, "a run")
        curves = {}
        for name in CURVE_BY_METRIC.values():
            curves[name] = {int(step): value for step, value in stored[name].items()}
        self.history = History(**curves)

    def save(self) -> None:
        """Write the file, and a plot of the reward or else the loss. Only the first host does."""
        if not is_leader():
            return
        history = self.history
        content = {
            "format": FORMAT,
            **self.identity,
            "base_adapter": str(self.base_adapter) if self.base_adapter else None,
            adapters.BASE_FINGERPRINT: self.base_fingerprint,
            **asdict(history),
        }
        write_json(self.folder / adapters.RECORD, content)

        if history.rewards:
            figure = plot_curves("reward", history.rewards, history.validation_rewards)
        elif history.losses:
            figure = plot_curves("loss", history.losses, history.validation_losses)
        else:
            return
        write_whole(self.folder / PLOT_FILE, figure.encoded(dpi=120))
