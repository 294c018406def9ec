"""Offline post-training, which learns from the preference pairs in the data."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any

import jax

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.options.schema import VOICE_OPTIONS, Options
from audex_jax.training.batches import select_rows
from audex_jax.training.data import Splits
from audex_jax.training.dpo import DPO, DPOMicroBatch, ExamplePair
from audex_jax.training.generation import ValidationJudge, generate_takes
from audex_jax.training.objective import (
    GetModel,
    LossAndMetrics,
    Objective,
    StepBatch,
    ValidationResult,
)
from audex_jax.training.preprocessing import build_examples, digest_examples, with_progress_bar
from audex_jax.training.rows import PreferencePair, TrainingRow
from audex_jax.training.run_record import History
from modeling.weights import Params


class OfflineObjective(Objective):
    """DPO on fixed pairs. The model speaks only at a validation, with `speak_options`."""

    def __init__(
        self, dpo: DPO, splits: Splits, *, speak_options: Options, judge: Any, progress: bool
    ) -> None:
        self.num_iterations = dpo.num_iterations
        self._dpo = dpo
        self._judge = ValidationJudge(dpo.tts, judge)
        self._jitted_loss = jax.jit(self.loss)

        voice = {name: speak_options.get(name) for name in VOICE_OPTIONS}
        rows = with_progress_bar(splits.train + splits.validation, progress)
        pairs = [_build_pair(dpo.tts, row, voice) for row in rows]
        self._train_pairs = pairs[: len(splits.train)]
        self._validation_pairs = pairs[len(splits.train) :]
        self._validation_requests = [
            speak_options | row.resolve_voice(voice, dpo.tts) | {"text": row.text}
            for row in splits.validation[: dpo.recipe.validation_samples]
        ]

    @property
    def identity(self) -> dict[str, Any]:
        return {
            **self._dpo.identity,
            "data": digest_examples(chain.from_iterable(self._train_pairs)),
            "validation": digest_examples(chain.from_iterable(self._validation_pairs)),
        }

    def build_batch(self, step: int, get_model: GetModel, history: History) -> StepBatch:
        recipe = self._dpo.recipe
        pairs = select_rows(self._train_pairs, step, recipe)
        return StepBatch(self._dpo.batch_pairs(pairs, noise_seed=(recipe.seed, step)), metrics={})

    def loss(self, params: Params, micro_batch: DPOMicroBatch) -> LossAndMetrics:
        loss, metrics = self._dpo.loss(params, micro_batch)
        # No take is rewarded here, so DPO's margin is reported as the reward.
        return loss, metrics | {"reward": metrics["margin"]}

    def validate(self, get_model: GetModel) -> ValidationResult:
        if not self._validation_pairs:
            return ValidationResult(metrics={})
        model = get_model()
        totals: dict[str, float] = defaultdict(float)
        for micro_batch in self._dpo.batch_pairs(self._validation_pairs):
            loss, metrics = self._jitted_loss(model.params["lm"], micro_batch)
            for name, value in (metrics | {"loss": loss}).items():
                totals[name] += float(value)
        takes = generate_takes(model, self._validation_requests)
        return ValidationResult(
            metrics={**totals, **self._judge.compute_metrics(takes)},
            samples=[take for take in takes if take is not None],
        )


def _build_pair(tts: TTS, row: TrainingRow, default_voice: Options) -> ExamplePair:
    if not isinstance(row.spoken, PreferencePair):
        raise InputError(f"{row.origin}: give preferred and rejected, as other rows do")
    preferred = build_examples(tts, replace(row, spoken=row.spoken.preferred), default_voice)
    rejected = build_examples(tts, replace(row, spoken=row.spoken.rejected), default_voice)
    if len(preferred) > 1 or len(rejected) > 1:
        raise InputError(f"{row.origin}: a take of a pair must be one piece")
    # Both are scored raw, whatever temperature or guidance they were sampled with.
    return ExamplePair(replace(preferred[0], settings={}), replace(rejected[0], settings={}))
