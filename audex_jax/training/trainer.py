"""A training run in its folder, whatever it optimises."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from jaxtyping import PyTree

from audex_jax.api.tts import TTS
from audex_jax.checkpoint.saving import adapters
from audex_jax.common import hosts
from audex_jax.common.errors import InputError, TrainingError
from audex_jax.common.files import StrPath, check_outside, locked_folder, remove_partial_files
from audex_jax.training import trainable
from audex_jax.training.objective import LossAndMetrics, Objective
from audex_jax.training.plots import Curve, plot_curves
from audex_jax.training.recipe import Recipe
from audex_jax.training.reporting import Callback, Reporter
from audex_jax.training.run_record import History, RunRecord
from modeling.weights import Params

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WARMUP_SHARE = 0.05


@dataclass(frozen=True, repr=False)
class Finetuned:
    """The trained model, and its metrics by step."""

    tts: TTS
    folder: Path
    losses: dict[int, float]
    validation_losses: dict[int, float]
    validation_cers: dict[int, float]

    @property
    def _main_metric(self) -> tuple[str, Curve, Curve]:
        """The name of the metric that shows progress, and its training and validation curves."""
        return "loss", self.losses, self.validation_losses

    def plot(self) -> "Figure":
        """The training and the validation curve, as a matplotlib figure."""
        return plot_curves(*self._main_metric)

    def __repr__(self) -> str:
        metric, training, validation = self._main_metric
        curves = {
            metric: training,
            f"validation {metric}": validation,
            "validation CER": self.validation_cers,
        }
        changes = []
        for name, curve in curves.items():
            if curve:
                changes.append(f"{name} {curve[min(curve)]:.4g} to {curve[max(curve)]:.4g}")
        return f"{len(self.losses)} steps: {', '.join(changes)}"


class Trainer:
    """Trains `tts` toward an objective in the folder `out`, and resumes unfinished work there."""

    def __init__(
        self,
        tts: TTS,
        out: StrPath,
        recipe: Recipe,
        *,
        optimizer: Any,
        callback: Callback | None,
        progress: bool,
    ) -> None:
        hosts.check_joined()
        if jax.process_count() > 1 and not hosts.spans_hosts(tts.mesh):
            raise InputError("on several hosts, load the model with a mesh that spans them")
        is_from_optax = hasattr(optimizer, "init") and hasattr(optimizer, "update")
        if optimizer is not None and not is_from_optax:
            raise InputError("optimizer should be from optax, such as optax.adamw(1e-4)")
        if callback is not None and not callable(callback):
            raise InputError("callback should be a function of (step, metrics)")
        self.folder = check_outside(out, tts.folder)
        self._tts = tts
        self._recipe = recipe
        self._optimizer = optimizer
        self._callback = callback
        self._progress = progress
        self._frozen_params = None if recipe.full else tts.params["lm"]
        self._model: TTS | None = None  # with the trained weights

    def train(self, objective: Objective) -> tuple[TTS, History]:
        """Train to the last step and save the adapter. Returns the model and the run's metrics."""
        initial_params = trainable.init_params(self._tts, self._recipe)
        fingerprints = self._tts.fingerprints()
        identity = self._build_identity(objective, weights=fingerprints[0])
        base_fingerprint = self._tts.base_fingerprint()
        record = RunRecord(self.folder, identity, self._tts.base_adapter, base_fingerprint)

        with ExitStack() as lock, hosts.watching():
            with hosts.together():
                if hosts.is_leader():
                    lock.enter_context(locked_folder(self.folder, "training run"))
                    record.resume(fingerprints)
                    remove_partial_files(self.folder)
                    record.save()
            if not hosts.is_leader():
                record.resume(fingerprints)
            trained_params = self._fit(objective, initial_params, record)
            model = self._get_model(trained_params)
            self._save_adapter(model)

        if self._recipe.full:  # read it back, so that a later LoRA knows where its base is
            model = model.with_adapter(self.folder)
        return model, record.history

    def _build_identity(self, objective: Objective, weights: str) -> dict[str, Any]:
        """All that decides the result. Work is resumed only under the same."""
        from audex_jax.training.loop import digest_optimizer  # slow to import

        return {
            "weights": weights,
            # Every run has these two, so that one kind of run is never resumed as another.
            "method": None,
            "loss": None,
            **objective.identity,
            **self._recipe.identity,
            "optimizer": None if self._optimizer is None else digest_optimizer(self._optimizer),
        }

    def _fit(self, objective: Objective, initial_params: Params, record: RunRecord) -> Params:
        """Take the steps that remain, and report and validate along the way."""
        from audex_jax.training.loop import (  # slow to import
            default_optimizer,
            find_latest_step,
            fit,
        )

        recipe = self._recipe
        optimizer = self._optimizer
        if optimizer is None:
            num_updates = recipe.steps * objective.num_iterations
            optimizer = default_optimizer(recipe.learning_rate, num_updates, WARMUP_SHARE)
        checkpoint_folder = self.folder / adapters.CHECKPOINTS
        first_step = find_latest_step(checkpoint_folder)

        with Reporter(
            self.folder,
            first_step=first_step,
            total_steps=recipe.steps,
            progress=self._progress,
            callback=self._callback,
        ) as reporter:
            batch_metrics: dict[str, float] = {}  # of the batch that was built last

            def loss(trained_params: Params, inputs: tuple[Params, PyTree]) -> LossAndMetrics:
                frozen_params, micro_batch = inputs
                params = trainable.merge_params(frozen_params, trained_params, self._tts.dtype)
                return objective.loss(params, micro_batch)

            def batch_at(step: int, trained_params: Params) -> list[PyTree]:
                nonlocal batch_metrics
                get_model = partial(self._get_model, trained_params)
                micro_batches, batch_metrics = objective.build_batch(
                    step, get_model, record.history
                )
                self._release_model()
                # The frozen weights go in as inputs, or they would be compiled in as constants.
                return [(self._frozen_params, micro_batch) for micro_batch in micro_batches]

            def report(step: int, loss_metrics: dict[str, float]) -> None:
                metrics = loss_metrics | batch_metrics
                record.history.add(step, metrics)
                reporter.log(step, metrics)

            validate = partial(self._validate, objective, record, reporter)
            if first_step == 0:
                validate(0, initial_params)
            return fit(
                loss,
                initial_params,
                optimizer,
                batch_at,
                steps=recipe.steps,
                folder=checkpoint_folder,
                iterations=objective.num_iterations,
                save_every=recipe.save_every,
                keep=recipe.keep,
                report=report,
                before_saving=validate,
            )

    def _validate(
        self,
        objective: Objective,
        record: RunRecord,
        reporter: Reporter,
        step: int,
        trained_params: Params,
    ) -> None:
        """Validate the weights of `step`, report the result, and save the record."""
        result = objective.validate(partial(self._get_model, trained_params))
        self._release_model()
        loss = result.metrics.get("loss", 0)
        if not math.isfinite(loss):
            raise TrainingError(f"the validation loss is {loss} at step {step}")
        metrics = {f"validation/{name}": value for name, value in result.metrics.items()}
        record.history.add(step, metrics)
        reporter.log(step, metrics, result.samples)
        record.save()

    def _get_model(self, trained_params: Params) -> TTS:
        """The model with `trained_params`.

        With a LoRA it is the same object at every step, so it keeps its compiled programs, and it
        shares the base weights.
        """
        tts = self._tts
        if tts.mesh and not self._recipe.full:
            trained_params = adapters.replicated(trained_params, tts.mesh)
        params = trainable.merge_params(self._frozen_params, trained_params, tts.dtype)
        if tts.mesh and self._recipe.full:
            params = jax.device_put(params, tts.shardings(params))
        if self._model is None:
            self._model = tts.replace(params={"lm": params})
        self._model.params["lm"] = params
        return self._model

    def _release_model(self) -> None:
        """Free a full run's copy of all weights, which would stay in memory beside the gradient."""
        if self._recipe.full:
            self._model = None

    def _save_adapter(self, model: TTS) -> None:
        """Save the result, unless the run had already finished."""
        adapter_folder = self.folder / adapters.FOLDER
        is_saved = hosts.gathered(adapter_folder.exists()).any()  # the hosts must agree
        if not is_saved:
            model.save_adapter(adapter_folder, full=self._recipe.full)
