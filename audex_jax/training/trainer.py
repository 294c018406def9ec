"""A training run in its folder, whatever it optimises."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from audex_jax.api.tts import TTS
from audex_jax.checkpoint.saving import adapters
from audex_jax.checkpoint.saving.fingerprints import fingerprint_in
from audex_jax.common import hosts
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError, TrainingError
from audex_jax.common.files import StrPath, check_outside, locked_folder
from audex_jax.common.functions import name_of
from audex_jax.synthesis.speech import Speech
from audex_jax.training import trainable
from audex_jax.training.monitor import Callback, Monitor
from audex_jax.training.recipe import Recipe
from audex_jax.training.record import FILE, RunRecord, plot_curves
from modeling.weights import Params

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Figures = dict[str, float]
WARM_UP = 0.05


@dataclass(frozen=True, repr=False)
class Finetuned:
    """The trained model, and its figures by step."""

    tts: TTS
    folder: Path
    losses: dict[int, float]
    validation_losses: dict[int, float]
    validation_cers: dict[int, float]

    @property
    def _curves(self) -> dict[str, dict[int, float]]:
        return {"loss": self.losses, "validation loss": self.validation_losses}

    def plot(self) -> "Figure":
        """The training and the validation curve, as a matplotlib figure."""
        return plot_curves(self._curves)

    def __repr__(self) -> str:
        curves = self._curves | {"validation CER": self.validation_cers}
        spans = (
            f"{name} {own[min(own)]:.4g} to {own[max(own)]:.4g}"
            for name, own in curves.items()
            if own
        )
        return f"{len(self.losses)} steps: {', '.join(spans)}"


class Objective(ABC):
    iterations = 1  # updates on each step's batch

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What decides the result, besides the weights and the recipe."""

    @abstractmethod
    def loss(self, params: Params, part: PyTree) -> tuple[Float[Array, ""], dict[str, Any]]:
        """This part's share of its step's loss, and of any other figures."""

    @abstractmethod
    def parts(
        self, step: int, model: Callable[[], TTS], record: RunRecord
    ) -> tuple[list[PyTree], Figures]:
        """What a step learns from. It may depend only on the step and on these arguments."""

    @abstractmethod
    def validate(self, model: Callable[[], TTS]) -> tuple[Figures, list[Speech]]: ...


def source_of(function: Callable[..., Any]) -> str:
    """Enough to notice another function, and the same after a restart."""
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(function)
    return f"{name_of(function)} {content_digest(np.frombuffer(source.encode(), np.uint8))[:16]}"


class Trainer:
    def __init__(
        self,
        tts: TTS,
        out: StrPath,
        recipe: Recipe,
        optimizer: Any,
        progress: bool,
        callback: Callback | None,
    ) -> None:
        if jax.process_count() > 1 and not hosts.spans_hosts(tts.mesh):
            raise InputError("on several hosts, load the model with a mesh that spans them")
        if optimizer is not None and not all(hasattr(optimizer, n) for n in ("init", "update")):
            raise InputError("optimizer should be from optax, such as optax.adamw(1e-4)")
        if not (callback is None or callable(callback)):
            raise InputError("callback should be a function of (step, figures)")
        self._tts, self._recipe, self._optimizer = tts, recipe, optimizer
        self._progress, self._callback = progress, callback
        self._frozen = None if recipe.full else tts.params["lm"]
        self._model: TTS | None = None
        self.folder = check_outside(out, tts.folder)

    def train(self, objective: Objective) -> tuple[TTS, RunRecord]:
        tts, folder = self._tts, self.folder
        start, identity = trainable.initial(tts, self._recipe), self._identity(objective)
        with ExitStack() as stack, hosts.watching():
            with hosts.together():
                if hosts.is_leader():
                    stack.enter_context(locked_folder(folder, "training run"))
                    RunRecord(folder, identity).begin(tts.base_adapter)
            trained = self._fit(objective, start, record := RunRecord(folder, identity))
            tuned = self._with(trained)
            if not hosts.gathered((folder / adapters.FOLDER).exists()).any():
                tuned.save_adapter(folder / adapters.FOLDER, full=self._recipe.full)
        return tuned.with_adapter(folder) if self._recipe.full else tuned, record

    def _identity(self, objective: Objective) -> dict[str, Any]:
        """Work is resumed only under the same."""
        from audex_jax.training.loop import optimizer_digest  # slow to import

        recipe = {k: v for k, v in asdict(self._recipe).items() if k not in Recipe.CHANGEABLE}
        known = self._tts.fingerprints()
        return {
            "weights": fingerprint_in(self.folder / FILE, known) or known[0],
            **dict.fromkeys(("method", "loss")),
            **objective.identity,
            **recipe,
            "optimizer": self._optimizer and optimizer_digest(self._optimizer),
        }

    def _with(self, trained: Params) -> TTS:
        """The model as it is now. A LoRA's shares the base weights, and every step's programs."""
        tts = self._tts
        if tts.mesh and not self._recipe.full:
            trained = adapters.replicated(trained, tts.mesh)
        params = trainable.joined(self._frozen, trained, tts.dtype)
        if tts.mesh and self._recipe.full:
            params = jax.device_put(params, tts.shardings(params))
        self._model = self._model or tts.replace(params={"lm": params})
        self._model.params["lm"] = params
        return self._model

    def _fit(self, objective: Objective, start: Params, record: RunRecord) -> Params:
        from audex_jax.training.loop import default_optimizer, fit, latest_step

        recipe, folder, sampled = self._recipe, self.folder / adapters.CHECKPOINTS, Figures()

        def loss(trained: Params, part: PyTree) -> tuple[Float[Array, ""], dict[str, Any]]:
            return objective.loss(trainable.joined(part[0], trained, self._tts.dtype), part[1])

        def batch_at(step: int, trained: Params) -> list[PyTree]:
            nonlocal sampled
            parts, sampled = objective.parts(step, lambda: self._with(trained), record)
            self._forget_copies()
            return [(self._frozen, part) for part in parts]

        def report(step: int, figures: Figures) -> None:
            record.add(step, figures | sampled)
            monitor.log(step, figures | sampled)

        def validate(step: int, trained: Params) -> None:
            found, samples = objective.validate(lambda: self._with(trained))
            self._forget_copies()
            if not math.isfinite(loss := found.get("loss", 0)):
                raise TrainingError(f"the validation loss is {loss} at step {step}")
            figures = {f"validation/{name}": value for name, value in found.items()}
            record.add(step, figures)
            monitor.log(step, figures, samples)
            record.save()

        updates = recipe.steps * objective.iterations
        optimizer = self._optimizer or default_optimizer(recipe.learning_rate, updates, WARM_UP)
        first = latest_step(folder)
        with Monitor(self.folder, first, recipe.steps, self._progress, self._callback) as monitor:
            if not first:
                validate(0, start)
            return fit(
                loss,
                start,
                optimizer,
                batch_at,
                steps=recipe.steps,
                folder=folder,
                iterations=objective.iterations,
                save_every=recipe.save_every,
                keep=recipe.keep,
                report=report,
                before_saving=validate,
            )

    def _forget_copies(self) -> None:
        """All weights in the model's type would otherwise stay beside the gradient's."""
        if self._recipe.full:
            self._model = None
