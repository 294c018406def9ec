"""Group relative policy optimisation (GRPO): from rewarded takes to micro-batches and a loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from more_itertools import chunked

from audex_jax.api.tts import TTS
from audex_jax.common.sizes import padded, slots_for
from audex_jax.scoring.examples import Example
from audex_jax.training import losses
from audex_jax.training.algorithm import Algorithm, divide_sums
from audex_jax.training.batches import collate
from audex_jax.training.objective import LossAndMetrics
from audex_jax.training.recipe import Recipe
from audex_jax.training.rollouts import RolloutGroup
from modeling.weights import Params
from sampling.scoring import Batch

MAX_MICRO_BATCH_SIZE = 16


class GRPOMicroBatch(NamedTuple):
    """The takes of one forward pass, with all else that their loss needs."""

    batch: Batch
    reference_logprobs: Float[Array, "B T-1"] | None  # None if the KL has no weight
    old_logprobs: Float[Array, "B T-1"] | None  # None if the weights that sampled take one update
    advantages: Float[np.ndarray, " B"]
    num_tokens: np.float32  # that were sampled in the whole step


class _Completion(NamedTuple):
    example: Example
    advantage: float


class GRPO(Algorithm):
    """Raises the probability of the takes whose rewards are above their group's mean."""

    name = "grpo"

    def __init__(
        self, tts: TTS, recipe: Recipe, *, beta: float, num_iterations: int, epsilon: float
    ) -> None:
        super().__init__(tts, recipe, beta=beta, num_iterations=num_iterations)
        self.epsilon = epsilon

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"epsilon": self.epsilon}

    def build_micro_batches(self, groups: list[RolloutGroup], policy: TTS) -> list[GRPOMicroBatch]:
        group_size = len(groups[0].rewards)
        size = slots_for(min(group_size, MAX_MICRO_BATCH_SIZE), self.tts.mesh)
        completions = _collect_completions(groups)
        # Takes of like length share a pass, so that little is padded.
        completions.sort(key=lambda completion: len(completion.example), reverse=True)
        num_tokens = np.float32(sum(completion.example.steps for completion in completions))

        micro_batches = []
        for chunk in chunked(completions, size):
            examples = [completion.example for completion in chunk]
            advantages = np.array([completion.advantage for completion in chunk], np.float32)
            batch = collate(examples, size=size, mesh=self.tts.mesh)
            reference_logprobs = old_logprobs = None
            if self.beta > 0:
                reference_logprobs = self._reference_logprobs(batch)
            if self.num_iterations > 1:
                old_logprobs = self._jitted_logprobs(policy.params["lm"], batch)
            micro_batch = GRPOMicroBatch(
                batch=batch,
                reference_logprobs=reference_logprobs,
                old_logprobs=old_logprobs,
                advantages=padded(advantages, size),
                num_tokens=num_tokens,
            )
            micro_batches.append(micro_batch)
        return micro_batches

    def loss(self, params: Params, micro_batch: GRPOMicroBatch) -> LossAndMetrics:
        batch, reference_logprobs, old_logprobs, advantages, num_tokens = micro_batch
        logprobs = self._logprobs(params, batch, self.recipe.remat)
        detached_logprobs = jax.lax.stop_gradient(logprobs)
        if old_logprobs is None:
            old_logprobs = detached_logprobs
        if reference_logprobs is None:
            reference_logprobs = detached_logprobs
        sums = losses.grpo(
            logprobs,
            old_logprobs,
            reference_logprobs,
            mask=batch.loss_mask[:, 1:],
            advantages=jnp.asarray(advantages),
            epsilon=self.epsilon,
            beta=self.beta,
        )
        return divide_sums(sums, num_tokens)


def _collect_completions(groups: list[RolloutGroup]) -> list[_Completion]:
    """The takes that there is something to learn from, each with its advantage."""
    completions = []
    for group in groups:
        if np.ptp(group.rewards) == 0:  # equal rewards have nothing to teach
            continue
        advantages = losses.advantages(group.rewards)
        for example, advantage in zip(group.examples, advantages, strict=True):
            if example is not None:
                completions.append(_Completion(example, advantage))
    return completions
