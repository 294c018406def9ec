"""Direct preference optimisation (DPO): from pairs of takes to micro-batches and a loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from audex_jax.api.tts import TTS
from audex_jax.scoring.examples import collated
from audex_jax.scoring.passes import Pass, in_passes
from audex_jax.scoring.scores import placed
from audex_jax.training import losses
from audex_jax.training.algorithm import Algorithm, blank_logprobs, divide_sums
from audex_jax.training.objective import Fits, LossAndMetrics
from audex_jax.training.preprocessing import ExamplePair
from audex_jax.training.rollouts import RolloutGroup
from modeling.weights import Params
from sampling.scoring import Batch

DIFFUSION_DPO_BETA = 2000.0  # the lower of the two in arXiv 2311.12908, whose loss Ming's follows


class DPOMicroBatch(NamedTuple):
    """The pairs of one forward pass, with all else that their loss needs."""

    batch: Batch  # each preferred take is followed by its rejected one
    reference_logprobs: Float[Array, "B T-1"]
    num_pairs: np.float32  # in the whole step


class DPO(Algorithm):
    """Raises the probability of each preferred take against that of its rejected one."""

    name = "dpo"

    def build_micro_batches(
        self, groups: list[RolloutGroup], policy: TTS, fits: Fits
    ) -> list[DPOMicroBatch]:
        pairs = [_pair_best_with_worst(group) for group in groups]
        return self.batch_pairs([pair for pair in pairs if pair is not None], fits)

    def batch_pairs(
        self, pairs: Sequence[ExamplePair], fits: Fits, noise_seed: tuple[int, ...] = ()
    ) -> list[DPOMicroBatch]:
        """Cut `pairs` into micro-batches. `noise_seed` varies the noise of a loss that has any."""
        mesh = self.tts.mesh

        def build(one_pass: Pass) -> DPOMicroBatch:
            examples = []
            for index in one_pass.indices:
                seed = (*pairs[index].preferred.seed, *noise_seed, index)
                examples += [replace(take, seed=seed) for take in pairs[index]]  # the same noise
            batch = placed(collated(examples, 2 * one_pass.slots, one_pass.length), mesh)
            return DPOMicroBatch(batch, blank_logprobs(batch), np.float32(len(pairs)))

        lengths = [max(map(len, pair)) for pair in pairs]
        micro_batches = []
        for _, micro_batch in in_passes(lengths, self.recipe.batch_size, mesh, build, fits):
            logprobs = self._fixed_logprobs(self.tts, micro_batch.batch)
            micro_batches.append(micro_batch._replace(reference_logprobs=logprobs))
        return micro_batches

    def loss(self, params: Params, micro_batch: DPOMicroBatch) -> LossAndMetrics:
        batch, reference_logprobs, num_pairs = micro_batch
        logprobs = self._logprobs(params, batch, self.recipe.remat)
        sums = losses.dpo(
            self._of_each_take(logprobs, batch),
            self._of_each_take(reference_logprobs, batch),
            mask=batch.loss_mask[::2].any(axis=1),  # the pairs that are not padding
            beta=self.beta,
        )
        return divide_sums(sums, num_pairs)

    def _of_each_take(
        self, logprobs: Float[Array, "B T-1"], batch: Batch
    ) -> Float[Array, "pairs 2"]:
        """The log-probability of each whole take, or what stands in for it."""
        totals = logprobs.sum(axis=1)
        if not self.tts.supports("logprobs"):
            # Diffusion-DPO takes half of the mean error, and its betas are for that scale.
            totals /= 2 * jnp.maximum(batch.loss_mask.sum(axis=1), 1)
        return totals.reshape(-1, 2)


def _pair_best_with_worst(group: RolloutGroup) -> ExamplePair | None:
    """A group's best take and its worst, or None if no take is better than another."""
    scored = [
        (reward, example)
        for reward, example in zip(group.rewards, group.examples, strict=True)
        if example is not None and not np.isnan(reward)
    ]
    rewards = np.array([reward for reward, _ in scored])
    if not scored or losses.are_equal(rewards):
        return None
    return ExamplePair(preferred=scored[rewards.argmax()][1], rejected=scored[rewards.argmin()][1])
