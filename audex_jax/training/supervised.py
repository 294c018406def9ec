"""Supervised training, which learns known speech by teacher forcing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from more_itertools import chunked

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError, located
from audex_jax.common.sizes import slots_for
from audex_jax.options.schema import Options
from audex_jax.scoring.examples import Example, collated
from audex_jax.scoring.passes import MemoryBudget, Pass, in_passes
from audex_jax.scoring.scores import collated_pass, placed
from audex_jax.training import trainable
from audex_jax.training.batches import STEPS_SORTED_TOGETHER, LengthGroupedSampler, Prefetcher
from audex_jax.training.corpus.sources import digest_options
from audex_jax.training.generation import ValidationJudge, generate_takes
from audex_jax.training.objective import (
    Fits,
    GetModel,
    LossAndMetrics,
    Objective,
    StepBatch,
    StepContext,
    ValidationResult,
)
from audex_jax.training.preprocessing import build_examples
from audex_jax.training.recipe import Recipe
from audex_jax.training.rows import TrainingRow
from audex_jax.training.splits import Splits
from audex_jax.training.trials import Trial, try_loss
from modeling.weights import Params
from sampling.scoring import Batch

CustomLoss = Callable[[Params, Batch], Any]  # gives a mean, alone or with a dict of metrics

SPARE_STEPS = 48  # a validation's take may last twice as long as its row's speech, and these more
TRIED_EXAMPLES = 2  # few, to fit any memory, but a custom loss may compare one with another


class SupervisedMicroBatch(NamedTuple):
    """The examples of one forward pass, and the count that their loss is divided by."""

    batch: Batch
    num_steps: np.float32  # of speech, in the whole training step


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
        judge: ValidationJudge,
    ) -> None:
        self.splits = splits
        self._tts = tts
        self._recipe = recipe
        self._custom_loss = custom_loss
        self._judge = judge
        self._jitted_loss = jax.jit(self.loss)
        self._voice_digest = digest_options(default_voice)
        self._default_voice = tts.encode_voice_options(**default_voice)
        self._sampler = LengthGroupedSampler(splits.train, recipe)
        self._prefetcher = Prefetcher(self.examples_at, recipe.steps)
        for row in splits.longest_rows():  # the voice may leave them no room in the context
            self._build_examples(row)

    @property
    def identity(self) -> dict[str, Any]:
        return {"voice": self._voice_digest, "loss": self._custom_loss and "custom"}

    def examples_at(self, step: int) -> list[Example]:
        """The examples of `step`, of which `null_dropout` have the null condition."""
        recipe = self._recipe
        rng = np.random.default_rng([recipe.seed, step])
        examples: list[Example] = []
        for position in self._sampler.positions_at(step):
            for example in self._build_examples(self.splits.train[position]):
                seed = (recipe.seed, step, len(examples))
                is_null = rng.random() < recipe.null_dropout
                examples.append(replace(example, seed=seed, is_null=is_null))
        return examples

    def build_batch(self, step: int, context: StepContext) -> StepBatch:
        examples = self._prefetcher.at(step)
        micro_batches = self._build_micro_batches(examples, context.fits)
        return StepBatch(micro_batches, num_tokens=sum(map(len, examples)), metrics={})

    def loss(self, params: Params, micro_batch: SupervisedMicroBatch) -> LossAndMetrics:
        batch, num_steps = micro_batch
        if self._custom_loss is None:
            summed_loss = self._tts.loss(params, batch, remat=self._recipe.remat, reduction="sum")
            return summed_loss / num_steps, {}
        share_of_step = batch.loss_mask.sum() / num_steps
        return jax.tree.map(lambda mean: mean * share_of_step, self._call_custom(params, batch))

    def try_custom_loss(self, frozen: Params | None, trained: Params) -> Trial | None:
        if self._custom_loss is None:
            return None
        tts = self._tts

        def apply(loss: CustomLoss, trained: Params, inputs: tuple[Params, Batch]) -> Array:
            frozen, batch = inputs
            return loss(trainable.merge_params(frozen, trained, tts.dtype), batch)

        def custom_mean(params: Params, batch: Batch) -> Float[Array, ""]:
            return self._call_custom(params, batch)[0]

        count = min(TRIED_EXAMPLES, self._recipe.batch_size)
        examples = sorted(self.examples_at(0), key=len)[:count]
        batch = placed(collated(examples, slots_for(len(examples), tts.mesh)), tts.mesh)
        usual_loss = partial(tts.loss, remat=True)
        losses = (partial(apply, custom_mean), partial(apply, usual_loss))
        return try_loss(*losses, trained, (frozen, batch), tts.dtype)

    def validate(self, get_model: GetModel) -> ValidationResult:
        rows = self.splits.validation
        if not rows:
            return ValidationResult(metrics={})
        model = get_model()
        loss = self._validation_loss(model.params["lm"])
        requests = list(map(self._build_request, rows.sample(self._recipe.validation_samples)))
        takes = generate_takes(model, requests)
        return ValidationResult(
            metrics={"loss": loss, **self._judge.compute_metrics(takes)},
            samples=[take for take in takes if take is not None],
        )

    def _validation_loss(self, params: Params) -> float:
        budget = MemoryBudget(params, self._tts.mesh)
        fits = partial(budget.fits, lower=partial(self._jitted_loss.lower, params))
        summed_loss = 0.0
        num_steps = 0
        chunk_size = STEPS_SORTED_TOGETHER * self._recipe.batch_size
        for rows in chunked(self.splits.validation, chunk_size):
            examples = [example for row in rows for example in self._build_examples(row)]
            for micro_batch in self._build_micro_batches(examples, fits):
                share, _ = self._jitted_loss(params, micro_batch)
                summed_loss += float(share) * float(micro_batch.num_steps)
            num_steps += sum(example.steps for example in examples)
        return summed_loss / num_steps

    def _call_custom(self, params: Params, batch: Batch) -> LossAndMetrics:
        assert self._custom_loss
        output = self._custom_loss(params, batch)
        mean_loss, metrics = output if isinstance(output, tuple) else (output, {})
        if np.shape(mean_loss) != ():
            raise InputError(f"loss should return one number, not the shape {np.shape(mean_loss)}")
        return mean_loss, metrics

    def _build_examples(self, row: TrainingRow) -> list[Example]:
        with located(row.origin):
            return build_examples(self._tts, row, self._default_voice)

    def _build_micro_batches(
        self, examples: Sequence[Example], fits: Fits
    ) -> list[SupervisedMicroBatch]:
        mesh = self._tts.mesh
        num_steps = np.float32(sum(example.steps for example in examples))

        def build(one_pass: Pass) -> SupervisedMicroBatch:
            return SupervisedMicroBatch(collated_pass(examples, one_pass, mesh), num_steps)

        max_slots = min(self._recipe.batch_size, len(self.splits.train))
        passes = in_passes([len(example) for example in examples], max_slots, mesh, build, fits)
        return [micro_batch for _, micro_batch in passes]

    def _build_request(self, row: TrainingRow) -> Options:
        """The arguments of `speak` for a validation row."""
        longest = max(example.steps for example in self._build_examples(row))
        voice = row.resolve_voice(self._default_voice, self._tts)
        return voice | {"text": row.text, "max_steps": SPARE_STEPS + 2 * longest}
