"""Reporting a run as it goes: to a progress bar, to TensorBoard, and to the user's callback."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from tqdm import tqdm

from audex_jax.common.hosts import is_leader
from audex_jax.synthesis.speech import Speech

Callback = Callable[[int, dict[str, float]], object]  # of a step and its metrics

TENSORBOARD_FOLDER = "tensorboard"
MAX_LOGGED_SAMPLES = 4
PROGRESS_BAR_METRICS = {"loss": "loss", "reward": "reward", "tokens_per_second": "tokens/s"}


class Reporter:
    """Sends a run's metrics and samples on. Of several hosts, only the first does."""

    def __init__(
        self,
        folder: Path,
        *,
        first_step: int,
        total_steps: int,
        progress: bool,
        callback: Callback | None,
    ) -> None:
        from tensorboardX import SummaryWriter  # slow to import

        self._callback = callback if is_leader() else None
        # Steps that a killed run logged after its last checkpoint are taken again.
        first_repeated_step = first_step + 1 if first_step > 0 else 0
        self._writer = SummaryWriter(
            str(folder / TENSORBOARD_FOLDER),
            purge_step=first_repeated_step,
            write_to_disk=is_leader(),
        )
        self._progress_bar = tqdm(
            desc="training",
            total=total_steps,
            initial=first_step,
            unit="step",
            disable=not (progress and is_leader()),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress_bar.close()
        self._writer.close()

    def log(self, step: int, metrics: dict[str, float], samples: Sequence[Speech] = ()) -> None:
        """Report the metrics of a training step, or the metrics and samples of a validation."""
        self._write_events(step, metrics, samples)
        self._advance_progress_bar(step, metrics)
        if self._callback and metrics:
            self._callback(step, dict(metrics))

    def _write_events(
        self, step: int, metrics: dict[str, float], samples: Sequence[Speech]
    ) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        for index, speech in enumerate(samples[:MAX_LOGGED_SAMPLES]):
            if len(speech.audio) > 0:
                audio = speech.audio.clip(-1, 1)
                self._writer.add_audio(f"samples/{index}", audio, step, speech.sample_rate)
        self._writer.flush()

    def _advance_progress_bar(self, step: int, metrics: dict[str, float]) -> None:
        postfix = {
            label: f"{metrics[name]:.4g}"
            for name, label in PROGRESS_BAR_METRICS.items()
            if name in metrics
        }
        if postfix:  # a validation has none of them
            self._progress_bar.set_postfix(postfix, refresh=False)
            self._progress_bar.update(step - self._progress_bar.n)
