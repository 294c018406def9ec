"""Group relative policy optimisation (GRPO): from rewarded takes to micro-batches and a loss."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from audex_jax.api.tts import TTS
from audex_jax.common.sizes import padded
from audex_jax.scoring.passes import Pass, in_passes
from audex_jax.scoring.scores import collated_pass
from audex_jax.training import losses
from audex_jax.training.algorithm import Algorithm, blank_logprobs, divide_sums
from audex_jax.training.objective import Fits, LossAndMetrics
from audex_jax.training.recipe import Recipe
from audex_jax.training.rollouts import RolloutGroup
from modeling.weights import Params
from sampling.scoring import Batch

MAX_MICRO_BATCH_SIZE = 16


class GRPOSettings(NamedTuple):
    """The settings that only GRPO has, under TRL's names."""

    epsilon: float
    loss_type: losses.LossType
    scale_rewards: losses.RewardScale


class GRPOMicroBatch(NamedTuple):
    """The takes of one forward pass, with all else that their loss needs."""

    batch: Batch
    reference_logprobs: Float[Array, "B T-1"] | None  # None if the KL has no weight
    old_logprobs: Float[Array, "B T-1"] | None  # None if the weights that sampled take one update
    advantages: Float[np.ndarray, " B"]
    token_weights: Float[np.ndarray, " B"]  # of each of a take's tokens, in the step's loss
    num_tokens: np.float32  # in all the step's passes


class GRPO(Algorithm):
    """Raises the probability of the takes whose rewards are above their group's mean."""

    name = "grpo"

    def __init__(
        self,
        tts: TTS,
        recipe: Recipe,
        settings: GRPOSettings,
        *,
        beta: float,
        num_iterations: int,
        max_steps: int,
    ) -> None:
        super().__init__(tts, recipe, beta=beta, num_iterations=num_iterations)
        self.settings = settings
        self._max_steps = max_steps

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | self.settings._asdict()

    def build_micro_batches(
        self, groups: list[RolloutGroup], policy: TTS, fits: Fits
    ) -> list[GRPOMicroBatch]:
        rewards = np.stack([group.rewards for group in groups])
        takes = [example for group in groups for example in group.examples]
        advantages = losses.advantages(rewards, self.settings.scale_rewards).ravel()
        steps = np.array([take.steps if take else 0 for take in takes])
        token_weights = losses.token_weights(steps, self.settings.loss_type, self._max_steps)

        # A take with no advantage still has its KL term, if that has a weight.
        is_learnt = (steps > 0) & ((advantages != 0) | (self.beta > 0))
        examples = [take for take, learns in zip(takes, is_learnt, strict=True) if take and learns]
        advantages = advantages[is_learnt].astype(np.float32)
        token_weights = token_weights[is_learnt].astype(np.float32)

        def build(one_pass: Pass) -> GRPOMicroBatch:
            batch = collated_pass(examples, one_pass, self.tts.mesh)
            return GRPOMicroBatch(
                batch=batch,
                reference_logprobs=blank_logprobs(batch) if self.beta > 0 else None,
                old_logprobs=blank_logprobs(batch) if self.num_iterations > 1 else None,
                advantages=padded(advantages[one_pass.indices], one_pass.slots),
                token_weights=padded(token_weights[one_pass.indices], one_pass.slots),
                num_tokens=np.float32(steps[is_learnt].sum()),
            )

        max_slots = min(rewards.shape[1], MAX_MICRO_BATCH_SIZE)
        passes = in_passes(list(map(len, examples)), max_slots, self.tts.mesh, build, fits)
        return [self._with_logprobs(micro_batch, policy) for _, micro_batch in passes]

    def _with_logprobs(self, micro_batch: GRPOMicroBatch, policy: TTS) -> GRPOMicroBatch:
        """The micro-batch with its blanks filled in."""
        if micro_batch.reference_logprobs is not None:
            logprobs = self._fixed_logprobs(self.tts, micro_batch.batch)
            micro_batch = micro_batch._replace(reference_logprobs=logprobs)
        if micro_batch.old_logprobs is not None:
            logprobs = self._fixed_logprobs(policy, micro_batch.batch)
            micro_batch = micro_batch._replace(old_logprobs=logprobs)
        return micro_batch

    def loss(self, params: Params, micro_batch: GRPOMicroBatch) -> LossAndMetrics:
        logprobs = self._logprobs(params, micro_batch.batch, self.recipe.remat)
        old_logprobs = micro_batch.old_logprobs
        reference_logprobs = micro_batch.reference_logprobs
        detached_logprobs = jax.lax.stop_gradient(logprobs)
        if old_logprobs is None:
            old_logprobs = detached_logprobs
        if reference_logprobs is None:
            reference_logprobs = detached_logprobs
        sums = losses.grpo(
            logprobs,
            old_logprobs,
            reference_logprobs,
            mask=micro_batch.batch.loss_mask[:, 1:],
            advantages=micro_batch.advantages,
            token_weights=micro_batch.token_weights,
            epsilon=self.settings.epsilon,
            beta=self.beta,
        )
        _, metrics = divide_sums(sums, micro_batch.num_tokens)
        return sums["loss"], metrics
