"""A training run in its folder, whatever it optimises."""

import math
import time
from collections.abc import Callable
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
from audex_jax.common.files import (
    StrPath,
    check_holds_no_other_files,
    check_outside,
    locked_folder,
    remove_partial_files,
)
from audex_jax.scoring.passes import MemoryBudget
from audex_jax.training import trainable
from audex_jax.training.datasets import DATA_FOLDERS, RowLoader
from audex_jax.training.migrations import RunArguments, upgrade_run_record
from audex_jax.training.objective import LossAndMetrics, Objective, StepBatch, StepContext
from audex_jax.training.plots import Curve, plot_curves
from audex_jax.training.recipe import Recipe
from audex_jax.training.reporting import Callback, Reporter
from audex_jax.training.rows import TrainingRow
from audex_jax.training.run_record import History, RunRecord, check_same_run, read_run_record
from audex_jax.training.splits import Splits
from audex_jax.training.trials import Trial, try_optimizer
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
        if recipe.targets:  # a pattern that matches nothing is refused before the data are encoded
            tts.lora(rank=1, targets=recipe.targets)
        self.folder = check_outside(out, tts.folder)
        self._tts = tts
        self._recipe = recipe
        self._optimizer = optimizer
        self._callback = callback
        self._progress = progress
        self._frozen_params = None if recipe.full else tts.params["lm"]
        self._model: TTS | None = None  # with the trained weights
        self._record_as_read = read_run_record(self.folder)
        self._stored: dict[str, Any] = {}  # that record in today's format

    def load_splits(
        self, arguments: RunArguments, check_prompt: Callable[[TrainingRow], None] | None = None
    ) -> Splits:
        """Open the run's data, and encode what needs it. Another run's folder is refused first."""
        if self._record_as_read is None:
            check_holds_no_other_files(self.folder, ours=DATA_FOLDERS)
        else:
            check_same_run(self.folder, self._record_as_read, self._recipe.identity)
            self._stored = upgrade_run_record(self._record_as_read, self.folder, arguments)
        used_digests = [self._stored.get("data"), self._stored.get("validation")]
        used_digests += arguments.data.corpus_digests
        loader = RowLoader(self._tts, self.folder, self._progress, used_digests, check_prompt)
        return arguments.data.split(loader, self._recipe.seed, self._stored.get("held_out_texts"))

    def train(self, objective: Objective) -> tuple[TTS, History]:
        """Train to the last step and save the adapter. Returns the model and the run's metrics."""
        initial_params = trainable.init_params(self._tts, self._recipe)
        trials = self._run_trials(objective, initial_params)
        record = RunRecord(
            self.folder,
            self._identity(objective),
            trials,
            self._tts.base_adapter,
            self._tts.base_fingerprint(),
        )
        if self._stored:
            record.resume(self._stored)

        with ExitStack() as lock, hosts.watching():
            with hosts.together():
                if hosts.is_leader():
                    lock.enter_context(locked_folder(self.folder, "training run"))
                    if read_run_record(self.folder) != self._record_as_read:
                        raise InputError(f"another run has written to {self.folder}; start again")
                    objective.check_resumable()
                    remove_partial_files(self.folder)
                    record.save()
            trained_params = self._fit(objective, initial_params, record)
            model = self._get_model(trained_params)
            self._save_adapter(model)

        if self._recipe.full:  # read it back, so that a later LoRA knows where its base is
            model = model.with_adapter(self.folder)
        return model, record.history

    def _identity(self, objective: Objective) -> dict[str, Any]:
        """All that decides the result, apart from the trials. Work resumes only under the same."""
        return {
            "weights": self._tts.fingerprint(),
            # Every run has these two, so that one kind of run is never resumed as another.
            "method": None,
            "loss": None,
            **objective.splits.identity,
            **objective.identity,
            **self._recipe.identity,
            "optimizer": None if self._optimizer is None else "custom",
        }

    def _run_trials(self, objective: Objective, initial_params: Params) -> dict[str, Trial]:
        """Try the user's loss and optimiser, as far as there are any."""
        trials = {}
        if loss_trial := objective.try_custom_loss(self._frozen_params, initial_params):
            trials["loss"] = loss_trial
        if self._optimizer is not None:
            num_updates = self._recipe.steps * objective.num_iterations
            trials["optimizer"] = try_optimizer(self._optimizer, initial_params, num_updates)
        return trials

    def _fit(self, objective: Objective, initial_params: Params, record: RunRecord) -> Params:
        """Take the steps that remain, and report and validate along the way."""
        from audex_jax.training import loop  # slow to import

        recipe = self._recipe
        optimizer = self._optimizer
        if optimizer is None:
            num_updates = recipe.steps * objective.num_iterations
            optimizer = loop.default_optimizer(recipe.learning_rate, num_updates, WARMUP_SHARE)
        train_step = loop.Step(partial(self._loss, objective), optimizer, initial_params)
        budget = MemoryBudget((self._tts.params, initial_params), self._tts.mesh)
        checkpoint_folder = self.folder / adapters.CHECKPOINTS
        first_step = loop.find_latest_step(checkpoint_folder)

        with Reporter(
            self.folder,
            first_step=first_step,
            total_steps=recipe.steps,
            progress=self._progress,
            callback=self._callback,
        ) as reporter:
            batch = StepBatch([], 0, {})  # the one that was built last
            started = time.perf_counter()

            def batch_at(step: int, trained_params: Params) -> list[PyTree]:
                nonlocal batch
                lower = partial(train_step.compute_gradients.lower, trained_params)
                context = StepContext(
                    get_model=partial(self._get_model, trained_params),
                    fits=lambda micro_batch: budget.fits(self._with_frozen(micro_batch), lower),
                    history=record.history,
                )
                batch = objective.build_batch(step, context)
                self._release_model()
                return [self._with_frozen(micro_batch) for micro_batch in batch.micro_batches]

            def report(step: int, loss_metrics: dict[str, float]) -> None:
                nonlocal started
                now = time.perf_counter()
                speed = {"tokens_per_second": batch.num_tokens / (now - started)}
                started = now
                metrics = loss_metrics | batch.metrics | speed
                record.history.add(step, metrics)
                reporter.log(step, metrics)

            def validate(step: int, trained_params: Params) -> None:
                nonlocal started
                before = time.perf_counter()
                self._validate(objective, record, reporter, step, trained_params)
                started += time.perf_counter() - before  # which is no part of a step's time

            if first_step == 0:
                validate(0, initial_params)
            return loop.fit(
                train_step,
                initial_params,
                batch_at,
                steps=recipe.steps,
                folder=checkpoint_folder,
                iterations=objective.num_iterations,
                save_every=recipe.save_every,
                keep=recipe.keep,
                report=report,
                before_saving=validate,
            )

    def _with_frozen(self, micro_batch: PyTree) -> tuple[Params | None, PyTree]:
        # The frozen weights go in as inputs, or they would be compiled in as constants.
        return self._frozen_params, micro_batch

    def _loss(
        self, objective: Objective, trained_params: Params, inputs: tuple[Params, PyTree]
    ) -> LossAndMetrics:
        frozen_params, micro_batch = inputs
        params = trainable.merge_params(frozen_params, trained_params, self._tts.dtype)
        return objective.loss(params, micro_batch)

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
