"""Supervised training, which learns known speech by teacher forcing."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.options.schema import Options
from audex_jax.scoring.examples import Example
from audex_jax.training.batches import Batches
from audex_jax.training.data import Splits
from audex_jax.training.generation import ValidationJudge, generate_takes
from audex_jax.training.objective import (
    GetModel,
    LossAndMetrics,
    Objective,
    StepBatch,
    ValidationResult,
    describe_function,
)
from audex_jax.training.preprocessing import build_examples, digest_examples, with_progress_bar
from audex_jax.training.recipe import Recipe
from audex_jax.training.rows import TrainingRow
from audex_jax.training.run_record import History
from modeling.weights import Params
from sampling.scoring import Batch

CustomLoss = Callable[[Params, Batch], Any]  # gives a mean, alone or with a dict of metrics

SPARE_STEPS = 48  # a validation's take may last twice as long as its row's speech, and these more


class SupervisedMicroBatch(NamedTuple):
    """The examples of one forward pass, and the count that their loss is divided by."""

    batch: Batch
    num_tokens: np.float32  # the steps of speech in the whole training step


class SupervisedObjective(Objective):
    """The mean of `tts.loss`, or of a `custom_loss`, over all the speech in a step's batch."""

    def __init__(
        self,
        tts: TTS,
        recipe: Recipe,
        splits: Splits,
        *,
        default_voice: Options,
        custom_loss: CustomLoss | None,
        judge: Any,
        progress: bool,
    ) -> None:
        self._tts = tts
        self._recipe = recipe
        self._custom_loss = custom_loss
        self._judge = ValidationJudge(tts, judge)
        self._jitted_loss = jax.jit(self.loss)

        self._train_examples: list[Example] = []
        for row in with_progress_bar(splits.train, progress):
            self._train_examples += build_examples(tts, row, default_voice)

        self._validation_examples: list[Example] = []
        self._validation_requests: list[Options] = []
        for row in with_progress_bar(splits.validation, progress):
            examples = build_examples(tts, row, default_voice)
            self._validation_examples += examples
            if len(self._validation_requests) < recipe.validation_samples:
                self._validation_requests.append(_build_request(tts, row, examples, default_voice))

        all_examples = chain(self._train_examples, self._validation_examples)
        max_length = max(len(example) for example in all_examples)
        self._batches = Batches(self._train_examples, max_length, recipe, tts.mesh)

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "data": digest_examples(self._train_examples),
            "validation": digest_examples(self._validation_examples),
            "loss": None if self._custom_loss is None else describe_function(self._custom_loss),
        }

    def build_batch(self, step: int, get_model: GetModel, history: History) -> StepBatch:
        examples = self._batches.at(step)
        return StepBatch(self._build_micro_batches(examples), metrics={})

    def loss(self, params: Params, micro_batch: SupervisedMicroBatch) -> LossAndMetrics:
        batch, num_tokens = micro_batch
        if self._custom_loss is None:
            summed_loss = self._tts.loss(params, batch, remat=self._recipe.remat, reduction="sum")
            return summed_loss / num_tokens, {}

        output = self._custom_loss(params, batch)
        mean_loss, metrics = output if isinstance(output, tuple) else (output, {})
        if np.shape(mean_loss) != ():
            raise InputError(f"loss should return one number, not the shape {np.shape(mean_loss)}")
        share_of_step = batch.loss_mask.sum() / num_tokens
        return jax.tree.map(lambda mean: mean * share_of_step, (mean_loss, metrics))

    def validate(self, get_model: GetModel) -> ValidationResult:
        if not self._validation_examples:
            return ValidationResult(metrics={})
        model = get_model()
        losses = []
        for micro_batch in self._build_micro_batches(sorted(self._validation_examples, key=len)):
            loss, _ = self._jitted_loss(model.params["lm"], micro_batch)
            losses.append(float(loss))
        takes = generate_takes(model, self._validation_requests)
        return ValidationResult(
            metrics={"loss": sum(losses), **self._judge.compute_metrics(takes)},
            samples=[take for take in takes if take is not None],
        )

    def _build_micro_batches(self, examples: list[Example]) -> list[SupervisedMicroBatch]:
        num_tokens = np.float32(sum(example.steps for example in examples))
        batches = self._batches.micro_batches(examples)
        return [SupervisedMicroBatch(batch, num_tokens) for batch in batches]


def _build_request(
    tts: TTS, row: TrainingRow, examples: list[Example], default_voice: Options
) -> Options:
    """The arguments of `speak` for a validation row, whose speech is `examples`."""
    max_steps = SPARE_STEPS + 2 * max(example.steps for example in examples)
    return row.resolve_voice(default_voice, tts) | {"text": row.text, "max_steps": max_steps}
