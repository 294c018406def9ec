"""A run's `training.json`: what the run is for, and its metrics so far."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from audex_jax.checkpoint.saving import adapters
from audex_jax.common.files import (
    check_format,
    check_resumable,
    write_json,
    write_whole,
)
from audex_jax.common.hosts import is_leader
from audex_jax.common.text_files import read_json
from audex_jax.training.plots import Curve, plot_curves
from audex_jax.training.trials import Trial

FORMAT = 2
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


def read_run_record(folder: Path) -> dict[str, Any] | None:
    """The content of the folder's `training.json`, or None if it has none."""
    file = folder / adapters.RECORD
    if not file.exists():
        return None
    stored = read_json(file)
    check_format(stored, FORMAT, file, "a training run")
    return stored


def check_same_run(folder: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Refuse an `identity` that differs from the record's in any key that both have."""
    shared = {name: value for name, value in identity.items() if name in stored}
    check_resumable(folder, stored, shared, "a run")


@dataclass
class RunRecord:
    """The content of a run's `training.json`."""

    folder: Path
    identity: dict[str, Any]  # all that decides the result; a run is resumed only under the same
    trials: dict[str, Trial]  # of the user's loss and optimiser, which must give the same again
    base_adapter: Path | None  # the full fine-tuning that the run starts from
    base_fingerprint: str | None = None  # by which a checkpoint refuses another base
    held_out_texts: list[int] | None = None  # their keys, if they and not a share decide the split
    migrated: dict[str, Any] | None = None  # what `migrations` keeps of an earlier format
    history: History = field(default_factory=History)

    def resume(self, stored: Mapping[str, Any]) -> None:
        """Take the history from a `stored` record, which must be of this very run."""
        check_same_run(self.folder, stored, self.identity)
        earlier_trials = {name: Trial(**trial) for name, trial in stored.get("trials", {}).items()}
        agrees = {name: self.trials[name].agrees_with(old) for name, old in earlier_trials.items()}
        check_resumable(self.folder, agrees, dict.fromkeys(agrees, True), "a run")
        self.trials |= earlier_trials
        self.held_out_texts = stored.get("held_out_texts")
        self.migrated = stored.get("migrated")
        curves = {}
        for name in CURVE_BY_METRIC.values():
            curves[name] = {int(step): value for step, value in stored.get(name, {}).items()}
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
            "held_out_texts": self.held_out_texts,
            "migrated": self.migrated,
            "trials": {name: asdict(trial) for name, trial in self.trials.items()},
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
