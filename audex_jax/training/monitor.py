"""Showing a run as it goes: a progress bar, TensorBoard, and the user's own tracker."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from tqdm import tqdm

from audex_jax.common.hosts import is_leader
from audex_jax.synthesis.speech import Speech

Callback = Callable[[int, dict[str, float]], object]

FOLDER, SAMPLES_KEPT = "tensorboard", 4
SHOWN: Sequence[str] = ("loss", "reward")


class Monitor:
    """Only the first host reports."""

    def __init__(
        self, folder: Path, first: int, steps: int, progress: bool, callback: Callback | None
    ) -> None:
        from tensorboardX import SummaryWriter  # slow to import

        self._callback = callback if is_leader() else None
        # Steps that a killed run logged after its last checkpoint are taken again.
        self._writer = SummaryWriter(
            str(folder / FOLDER), purge_step=first and first + 1, write_to_disk=is_leader()
        )
        is_shown = progress and is_leader()
        self._bar = tqdm(
            desc="training", total=steps, initial=first, unit="step", disable=not is_shown
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._writer.close()

    def log(self, step: int, figures: dict[str, float], samples: Sequence[Speech] = ()) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        for index, speech in enumerate(samples[:SAMPLES_KEPT]):
            if len(speech.audio):
                audio = speech.audio.clip(-1, 1)
                self._writer.add_audio(f"samples/{index}", audio, step, speech.sample_rate)
        self._writer.flush()
        if shown := {k: f"{v:.4g}" for k, v in figures.items() if k in SHOWN}:
            self._bar.set_postfix(shown, refresh=False)
            self._bar.update(step - self._bar.n)
        if self._callback and figures:
            self._callback(step, dict(figures))
