"""Online post-training, which learns from the policy's rewarded rollouts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from audex_jax.common.errors import located
from audex_jax.common.functions import name_of
from audex_jax.options.schema import SCALARS, scalars_in
from audex_jax.training.algorithm import Algorithm
from audex_jax.training.batches import select_rows
from audex_jax.training.corpus.sources import digest_options
from audex_jax.training.generation import ValidationJudge
from audex_jax.training.objective import (
    GetModel,
    LossAndMetrics,
    Objective,
    StepBatch,
    StepContext,
    ValidationResult,
)
from audex_jax.training.reward_trial import check_trial, store_trial
from audex_jax.training.rollouts import Rollouts
from audex_jax.training.splits import Splits
from modeling.weights import Params


class OnlineObjective(Objective):
    """GRPO or DPO on groups of takes, which the policy samples anew at each step."""

    def __init__(
        self,
        algorithm: Algorithm,
        rollouts: Rollouts,
        splits: Splits,
        *,
        group_size: int,
        judge: ValidationJudge,
        folder: Path,
    ) -> None:
        self.splits = splits
        self.num_iterations = algorithm.num_iterations
        self._algorithm = algorithm
        self._rollouts = rollouts
        self._group_size = group_size
        self._judge = judge
        self._folder = folder
        for row in splits.longest_rows():
            with located(row.origin):
                rollouts.check_prompt(row)
            self._scorers = rollouts.scorers_for(row)  # which raises if it needs a missing voice

    @property
    def identity(self) -> dict[str, Any]:
        rollouts = self._rollouts
        others = {name: value for name, value in rollouts.options.items() if name not in SCALARS}
        return {
            **self._algorithm.identity,
            "sampling": scalars_in(rollouts.options),
            "options": digest_options(others),
            "group_size": self._group_size,
            "reward": _describe(rollouts.reward),
            "judge": _describe(rollouts.judge),
            "lowest_reward": rollouts.lowest_reward,
        }

    def check_resumable(self) -> None:
        check_trial(self._folder, self._scorers)

    def build_batch(self, step: int, context: StepContext) -> StepBatch:
        recipe = self._algorithm.recipe
        policy = context.get_model()
        groups, rewarded = self._rollouts.groups(
            policy,
            select_rows(self.splits.train, step, recipe),
            group_size=self._group_size,
            seed_and_step=(recipe.seed, step),
            # The history counts steps from 1, so this is the step before.
            previous_lowest_reward=context.history.lowest_rewards.get(step),
        )
        store_trial(self._folder, self._scorers, rewarded.takes, rewarded.scores)
        micro_batches = self._algorithm.build_micro_batches(groups, policy, context.fits)
        examples = [example for group in groups for example in group.examples if example]
        return StepBatch(micro_batches, sum(map(len, examples)), rewarded.metrics)

    def loss(self, params: Params, micro_batch: PyTree) -> LossAndMetrics:
        return self._algorithm.loss(params, micro_batch)

    def validate(self, get_model: GetModel) -> ValidationResult:
        rows = self.splits.validation.sample(self._algorithm.recipe.validation_samples)
        if not rows:
            return ValidationResult(metrics={})
        rewarded = self._rollouts.sample_takes(get_model(), rows, seeds=range(len(rows)))
        metrics = {
            name: value
            for name, value in rewarded.metrics.items()
            if name == "failed" or name.startswith("reward")
        }
        is_reward_the_cer = self._rollouts.reward == "cer" and self._rollouts.lowest_reward is None
        if is_reward_the_cer:  # then the takes need not be transcribed again
            metrics["cer"] = -metrics["reward"]
        else:
            metrics |= self._judge.compute_metrics(rewarded.takes)
        return ValidationResult(metrics, [take for take in rewarded.takes if take is not None])


def _describe(reward_or_judge: Any) -> Any:
    """A reward or a judge as JSON. A function is known by its trial, and not by its name."""
    if isinstance(reward_or_judge, Mapping):
        return [[_describe(term), weight] for term, weight in reward_or_judge.items()]
    if callable(reward_or_judge):
        return "custom"
    if hasattr(reward_or_judge, "transcribe"):
        return name_of(reward_or_judge)
    return None if reward_or_judge is None else str(reward_or_judge)
