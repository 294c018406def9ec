"""GRPO and DPO: from rewarded takes to batches, and from those to a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from more_itertools import chunked

from audex_jax.api.tts import TTS
from audex_jax.common.sizes import padded, slots_for
from audex_jax.scoring.examples import Example, collated
from audex_jax.scoring.scores import placed
from audex_jax.training import objectives
from audex_jax.training.recipe import Recipe
from audex_jax.training.rollouts import Group
from modeling.weights import Params
from sampling.scoring import Batch

MOST_IN_A_PASS = 16
ExamplePair = tuple[Example, Example]


class Part(NamedTuple):
    batch: Batch
    reference: Float[Array, "B T-1"] | None
    old: Float[Array, "B T-1"] | None  # None while the weights are still those that sampled
    advantages: Float[np.ndarray, " B"] | None
    total: np.float32  # of the steps or pairs in the whole step


@dataclass
class Method(ABC):
    tts: TTS
    recipe: Recipe
    iterations: int
    beta: float

    @abstractmethod
    def parts(self, groups: list[Group], model: TTS) -> list[Part]: ...

    @abstractmethod
    def terms(self, params: Params, part: Part) -> objectives.Terms: ...

    @property
    def identity(self) -> dict[str, Any]:
        name = type(self).__name__.lower()
        return {"method": name, "beta": self.beta, "num_iterations": self.iterations}

    def logprobs(self, params: Params, batch: Batch, remat: bool = False) -> Float[Array, "B T-1"]:
        """For Ming, the negated loss stands in, as in Diffusion-DPO (arXiv 2311.12908)."""
        if self.tts.score_name != "log_probability":
            return -self.tts.loss(params, batch, remat=remat, reduction="none")
        return self.tts.logprobs(params, batch, as_sampled=True, remat=remat)[0]

    @cached_property
    def frozen_logprobs(self) -> Callable[[Params, Batch], Float[Array, "B T-1"]]:
        return jax.jit(self.logprobs)

    def batch_of(self, examples: Sequence[Example], size: int) -> Batch:
        return placed(collated(examples, size), self.tts.mesh)


@dataclass
class GRPO(Method):
    epsilon: float

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"epsilon": self.epsilon}

    def parts(self, groups: list[Group], model: TTS) -> list[Part]:
        """A group whose rewards are equal has nothing to teach."""
        size, parts = slots_for(min(len(groups[0].rewards), MOST_IN_A_PASS), self.tts.mesh), []
        takes = [
            (example, advantage)
            for examples, rewards in groups
            if np.ptp(rewards)
            for example, advantage in zip(examples, objectives.advantages(rewards), strict=True)
            if example
        ]
        count = np.float32(sum(example.steps for example, _ in takes))
        for own in chunked(sorted(takes, key=lambda take: -len(take[0])), size):
            batch = self.batch_of([example for example, _ in own], size)
            advantages = padded(np.array([advantage for _, advantage in own], np.float32), size)
            reference = self.frozen_logprobs(self.tts.params["lm"], batch) if self.beta else None
            old = self.frozen_logprobs(model.params["lm"], batch) if self.iterations > 1 else None
            parts.append(Part(batch, reference, old, advantages, count))
        return parts

    def terms(self, params: Params, part: Part) -> objectives.Terms:
        logprobs = self.logprobs(params, part.batch, self.recipe.remat)
        now, mask = jax.lax.stop_gradient(logprobs), part.batch.loss_mask[:, 1:]
        old, reference = (now if own is None else own for own in (part.old, part.reference))
        advantages = jnp.asarray(part.advantages)
        return objectives.grpo(logprobs, old, reference, mask, advantages, self.epsilon, self.beta)


class DPO(Method):
    def parts(self, groups: list[Group], model: TTS) -> list[Part]:
        """Each group's best take against its worst."""
        pairs = []
        for examples, rewards in groups:
            takes = [own for own in zip(rewards, examples, strict=True) if own[1]]
            (high, best), (low, worst) = (
                end(takes, key=lambda take: take[0], default=(0, None)) for end in (max, min)
            )
            if best and worst and high > low:
                pairs.append((best, worst))
        return self.of_pairs(pairs)

    def of_pairs(self, pairs: Sequence[ExamplePair], *entropy: int) -> list[Part]:
        size, parts = slots_for(self.recipe.batch_size, self.tts.mesh), []
        for own in chunked(enumerate(sorted(pairs, key=lambda pair: max(map(len, pair)))), size):
            # Both takes of a pair get the same noise, if the model's loss has any.
            seeds = {number: (*pair[0].seed, *entropy, number) for number, pair in own}
            examples = [replace(take, seed=seeds[number]) for number, pair in own for take in pair]
            batch = self.batch_of(examples, 2 * size)
            reference = self.frozen_logprobs(self.tts.params["lm"], batch)
            parts.append(Part(batch, reference, None, None, np.float32(len(pairs))))
        return parts

    def terms(self, params: Params, part: Part) -> objectives.Terms:
        steps = (self.logprobs(params, part.batch, self.recipe.remat), part.reference)
        logprobs, reference = (jnp.asarray(own).sum(axis=1).reshape(-1, 2) for own in steps)
        return objectives.dpo(logprobs, reference, part.batch.loss_mask[::2].any(axis=1), self.beta)
