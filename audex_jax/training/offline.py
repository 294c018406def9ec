"""Offline post-training, which learns from the preference pairs in the data."""

from collections import defaultdict
from functools import partial
from typing import Any

import jax
from more_itertools import chunked

from audex_jax.common.errors import located
from audex_jax.options.schema import VOICE_OPTIONS, Options
from audex_jax.scoring.passes import MemoryBudget
from audex_jax.training.batches import STEPS_SORTED_TOGETHER, Prefetcher, select_rows
from audex_jax.training.corpus.sources import digest_options
from audex_jax.training.dpo import DPO, DPOMicroBatch
from audex_jax.training.generation import ValidationJudge, generate_takes
from audex_jax.training.objective import (
    GetModel,
    LossAndMetrics,
    Objective,
    StepBatch,
    StepContext,
    ValidationResult,
)
from audex_jax.training.preprocessing import ExamplePair, build_pair
from audex_jax.training.rows import TrainingRow
from audex_jax.training.splits import Splits
from modeling.weights import Params


class OfflineObjective(Objective):
    """DPO on fixed pairs. The model speaks only at a validation, with `speak_options`."""

    def __init__(
        self, dpo: DPO, splits: Splits, *, speak_options: Options, judge: ValidationJudge
    ) -> None:
        self.splits = splits
        self.num_iterations = dpo.num_iterations
        self._dpo = dpo
        self._speak_options = speak_options
        self._judge = judge
        self._jitted_loss = jax.jit(self.loss)
        voice = {name: speak_options.get(name) for name in VOICE_OPTIONS}
        self._voice_digest = digest_options(voice)
        self._default_voice = dpo.tts.encode_voice_options(**voice)
        self._prefetcher = Prefetcher(self._pairs_at, dpo.recipe.steps)
        for row in splits.longest_rows():  # the voice may leave them no room in the context
            self._build_pair(row)

    @property
    def identity(self) -> dict[str, Any]:
        return {**self._dpo.identity, "voice": self._voice_digest}

    def build_batch(self, step: int, context: StepContext) -> StepBatch:
        pairs = self._prefetcher.at(step)
        noise_seed = (self._dpo.recipe.seed, step)
        micro_batches = self._dpo.batch_pairs(pairs, context.fits, noise_seed)
        num_tokens = sum(len(example) for pair in pairs for example in pair)
        return StepBatch(micro_batches, num_tokens, metrics={})

    def loss(self, params: Params, micro_batch: DPOMicroBatch) -> LossAndMetrics:
        loss, metrics = self._dpo.loss(params, micro_batch)
        # No take is rewarded here, so DPO's margin is reported as the reward.
        return loss, metrics | {"reward": metrics["margin"]}

    def validate(self, get_model: GetModel) -> ValidationResult:
        rows = self.splits.validation
        if not rows:
            return ValidationResult(metrics={})
        model = get_model()
        metrics = self._validation_metrics(model.params["lm"])
        requests = [
            self._speak_options | row.resolve_voice(self._default_voice, model) | {"text": row.text}
            for row in rows.sample(self._dpo.recipe.validation_samples)
        ]
        takes = generate_takes(model, requests)
        return ValidationResult(
            metrics=metrics | self._judge.compute_metrics(takes),
            samples=[take for take in takes if take is not None],
        )

    def _validation_metrics(self, params: Params) -> dict[str, float]:
        """The means of the loss and of DPO's other metrics over the validation set."""
        budget = MemoryBudget(params, self._dpo.tts.mesh)
        fits = partial(budget.fits, lower=partial(self._jitted_loss.lower, params))
        means: dict[str, float] = defaultdict(float)
        chunk_size = STEPS_SORTED_TOGETHER * self._dpo.recipe.batch_size
        for rows in chunked(self.splits.validation, chunk_size):
            share_of_set = len(rows) / len(self.splits.validation)
            for micro_batch in self._dpo.batch_pairs(list(map(self._build_pair, rows)), fits):
                loss, metrics = self._jitted_loss(params, micro_batch)
                for name, value in (metrics | {"loss": loss}).items():
                    means[name] += share_of_set * float(value)
        return dict(means)

    def _pairs_at(self, step: int) -> list[ExamplePair]:
        return list(map(self._build_pair, select_rows(self.splits.train, step, self._dpo.recipe)))

    def _build_pair(self, row: TrainingRow) -> ExamplePair:
        with located(row.origin):
            return build_pair(self._dpo.tts, row, self._default_voice)
