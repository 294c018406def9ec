"""Direct preference optimisation (DPO): from pairs of takes to micro-batches and a loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float
from more_itertools import chunked

from audex_jax.api.tts import TTS
from audex_jax.common.sizes import slots_for
from audex_jax.scoring.examples import Example
from audex_jax.training import losses
from audex_jax.training.algorithm import Algorithm, divide_sums
from audex_jax.training.batches import collate
from audex_jax.training.objective import LossAndMetrics
from audex_jax.training.rollouts import RolloutGroup
from modeling.weights import Params
from sampling.scoring import Batch


class ExamplePair(NamedTuple):
    """Two takes of one text, as examples to learn from."""

    preferred: Example
    rejected: Example


class DPOMicroBatch(NamedTuple):
    """The pairs of one forward pass, with all else that their loss needs."""

    batch: Batch  # each preferred take is followed by its rejected one
    reference_logprobs: Float[Array, "B T-1"]
    num_pairs: np.float32  # in the whole step


class DPO(Algorithm):
    """Raises the probability of each preferred take against that of its rejected one."""

    name = "dpo"

    def build_micro_batches(self, groups: list[RolloutGroup], policy: TTS) -> list[DPOMicroBatch]:
        pairs = [_pair_best_with_worst(group) for group in groups]
        return self.batch_pairs([pair for pair in pairs if pair is not None])

    def batch_pairs(
        self, pairs: Sequence[ExamplePair], noise_seed: tuple[int, ...] = ()
    ) -> list[DPOMicroBatch]:
        """Cut `pairs` into micro-batches. `noise_seed` varies the noise of a loss that has any."""
        by_length = sorted(pairs, key=lambda pair: max(len(pair.preferred), len(pair.rejected)))
        examples = []
        for index, (preferred, rejected) in enumerate(by_length):
            seed = (*preferred.seed, *noise_seed, index)  # both takes get the same noise
            examples += [replace(preferred, seed=seed), replace(rejected, seed=seed)]

        size = 2 * slots_for(self.recipe.batch_size, self.tts.mesh)
        micro_batches = []
        for chunk in chunked(examples, size):
            batch = collate(chunk, size=size, mesh=self.tts.mesh)
            reference_logprobs = self._reference_logprobs(batch)
            micro_batches.append(DPOMicroBatch(batch, reference_logprobs, np.float32(len(pairs))))
        return micro_batches

    def loss(self, params: Params, micro_batch: DPOMicroBatch) -> LossAndMetrics:
        batch, reference_logprobs, num_pairs = micro_batch
        logprobs = self._logprobs(params, batch, self.recipe.remat)
        sums = losses.dpo(
            _sum_each_take(logprobs),
            _sum_each_take(reference_logprobs),
            mask=batch.loss_mask[::2].any(axis=1),  # the pairs that are not padding
            beta=self.beta,
        )
        return divide_sums(sums, num_pairs)


def _pair_best_with_worst(group: RolloutGroup) -> ExamplePair | None:
    """A group's best take and its worst, or None if no take is better than another."""
    examples = [example for example in group.examples if example is not None]
    rewards = group.rewards[[example is not None for example in group.examples]]
    if not examples or np.ptp(rewards) == 0:
        return None
    return ExamplePair(preferred=examples[rewards.argmax()], rejected=examples[rewards.argmin()])


def _sum_each_take(logprobs: Float[Array, "B T-1"]) -> Float[Array, "pairs 2"]:
    return logprobs.sum(axis=1).reshape(-1, 2)
