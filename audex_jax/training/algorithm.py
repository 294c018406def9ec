"""What GRPO and DPO share: a reference policy, and the way from groups of takes to a loss."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from audex_jax.api.tts import TTS
from audex_jax.training.losses import Sums
from audex_jax.training.objective import Fits, LossAndMetrics
from audex_jax.training.recipe import Recipe
from audex_jax.training.rollouts import RolloutGroup
from modeling.weights import Params
from sampling.scoring import Batch


class Algorithm(ABC):
    """A method of post-training. `tts` is the model that it starts from: the reference policy."""

    name: ClassVar[str]

    def __init__(self, tts: TTS, recipe: Recipe, *, beta: float, num_iterations: int) -> None:
        self.tts = tts
        self.recipe = recipe
        self.beta = beta
        self.num_iterations = num_iterations
        self._jitted_logprobs = jax.jit(self._logprobs)

    @property
    def identity(self) -> dict[str, Any]:
        """Its settings, which a resumed run must repeat."""
        return {"method": self.name, "beta": self.beta, "num_iterations": self.num_iterations}

    @abstractmethod
    def build_micro_batches(self, groups: list[RolloutGroup], policy: TTS, fits: Fits) -> list[Any]:
        """Build what a step learns from, out of the `groups` that `policy` sampled."""

    @abstractmethod
    def loss(self, params: Params, micro_batch: PyTree) -> LossAndMetrics:
        """The micro-batch's share of its step's loss, and of the other metrics."""

    def _logprobs(self, params: Params, batch: Batch, remat: bool = False) -> Float[Array, "B T-1"]:
        """Each step's log-probability, under the temperature and guidance that sampled it."""
        if not self.tts.supports("logprobs"):
            # The negated loss stands in, as in Diffusion-DPO (arXiv 2311.12908).
            return -self.tts.loss(params, batch, remat=remat, reduction="none")
        logprobs, _ = self.tts.logprobs(params, batch, as_sampled=True, remat=remat)
        return logprobs

    def _fixed_logprobs(self, model: TTS, batch: Batch) -> Float[Array, "B T-1"]:
        """The log-probabilities under a model that the step does not change."""
        logprobs = self._jitted_logprobs(model.params["lm"], batch)
        return jax.device_put(logprobs, batch.loss_mask.sharding)


def blank_logprobs(batch: Batch) -> Float[Array, "B T-1"]:
    """Zeros that stand in for a batch's log-probabilities until its pass is known to fit."""
    slots, length = batch.loss_mask.shape
    return jax.device_put(np.zeros((slots, length - 1), np.float32), batch.loss_mask.sharding)


def divide_sums(sums: Sums, count: np.float32) -> LossAndMetrics:
    """The loss and the other metrics in `sums`, each divided by `count`."""
    metrics = {name: value / count for name, value in sums.items()}
    loss = metrics.pop("loss")
    return loss, metrics
