"""Online post-training, which learns from the policy's rewarded rollouts."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import PyTree

from audex_jax.common.functions import name_of
from audex_jax.options.schema import scalars_in
from audex_jax.training.algorithm import Algorithm
from audex_jax.training.batches import select_rows
from audex_jax.training.data import Splits
from audex_jax.training.generation import ValidationJudge
from audex_jax.training.objective import (
    GetModel,
    LossAndMetrics,
    Objective,
    StepBatch,
    ValidationResult,
    describe_function,
)
from audex_jax.training.rollouts import Rollouts
from audex_jax.training.run_record import History
from modeling.weights import Params


class OnlineObjective(Objective):
    """GRPO or DPO on groups of takes, which the policy samples anew at each step."""

    def __init__(
        self, algorithm: Algorithm, rollouts: Rollouts, splits: Splits, *, group_size: int
    ) -> None:
        self.num_iterations = algorithm.num_iterations
        self._algorithm = algorithm
        self._rollouts = rollouts
        self._group_size = group_size
        self._train_rows = splits.train
        self._validation_rows = splits.validation[: algorithm.recipe.validation_samples]
        self._judge = ValidationJudge(
            rollouts.tts, rollouts.judge, language=rollouts.options.get("language")
        )
        self._data_digest = rollouts.validate_and_digest(self._train_rows + self._validation_rows)

    @property
    def identity(self) -> dict[str, Any]:
        rollouts = self._rollouts
        return {
            **self._algorithm.identity,
            "data": self._data_digest,
            "sampling": scalars_in(rollouts.options),
            "group_size": self._group_size,
            "reward": _describe(rollouts.reward),
            "judge": _describe(rollouts.judge),
            "lowest_reward": rollouts.lowest_reward,
        }

    def build_batch(self, step: int, get_model: GetModel, history: History) -> StepBatch:
        recipe = self._algorithm.recipe
        policy = get_model()
        groups, metrics = self._rollouts.groups(
            policy,
            select_rows(self._train_rows, step, recipe),
            group_size=self._group_size,
            seed_and_step=(recipe.seed, step),
            # The history counts steps from 1, so this is the step before.
            previous_lowest_reward=history.lowest_rewards.get(step),
        )
        return StepBatch(self._algorithm.build_micro_batches(groups, policy), metrics)

    def loss(self, params: Params, micro_batch: PyTree) -> LossAndMetrics:
        return self._algorithm.loss(params, micro_batch)

    def validate(self, get_model: GetModel) -> ValidationResult:
        rows = self._validation_rows
        if not rows:
            return ValidationResult(metrics={})
        rewarded = self._rollouts.sample_takes(get_model(), rows, seeds=range(len(rows)))
        metrics = {name: rewarded.metrics[name] for name in ("reward", "failed")}
        is_reward_the_cer = self._rollouts.reward == "cer" and self._rollouts.lowest_reward is None
        if is_reward_the_cer:  # then the takes need not be transcribed again
            metrics["cer"] = -metrics["reward"]
        else:
            metrics |= self._judge.compute_metrics(rewarded.takes)
        return ValidationResult(metrics, [take for take in rewarded.takes if take is not None])


def _describe(reward_or_judge: Any) -> Any:
    """A reward or a judge as JSON, by which a resumed run knows it."""
    if isinstance(reward_or_judge, Mapping):
        return [[_describe(term), weight] for term, weight in reward_or_judge.items()]
    if callable(reward_or_judge):
        return describe_function(reward_or_judge)
    if hasattr(reward_or_judge, "transcribe"):
        return name_of(reward_or_judge)
    return None if reward_or_judge is None else str(reward_or_judge)
