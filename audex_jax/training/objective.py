"""The interface between the trainer and what it optimises."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, PyTree

from audex_jax.api.tts import TTS
from audex_jax.common.caching import content_digest
from audex_jax.common.functions import name_of
from audex_jax.synthesis.speech import Speech
from audex_jax.training.run_record import History
from modeling.weights import Params

LossAndMetrics = tuple[Float[Array, ""], dict[str, Float[Array, ""]]]
# Gives the model with the weights of this step. That may copy them all, so it is done on demand.
GetModel = Callable[[], TTS]


class StepBatch(NamedTuple):
    """What one step learns from, and what was measured in making it."""

    micro_batches: list[PyTree]
    metrics: dict[str, float]


class ValidationResult(NamedTuple):
    """The metrics on the validation set, and the speech that was made for them."""

    metrics: dict[str, float]
    samples: Sequence[Speech] = ()


class Objective(ABC):
    """The data and the loss of one kind of training."""

    num_iterations = 1  # the updates on each step's batch

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What decides the result, besides the weights and the recipe."""

    @abstractmethod
    def build_batch(self, step: int, get_model: GetModel, history: History) -> StepBatch:
        """Build what `step` learns from. To be resumable, it depends only on these arguments."""

    @abstractmethod
    def loss(self, params: Params, micro_batch: PyTree) -> LossAndMetrics:
        """The micro-batch's share of its step's loss, and of any other metrics."""

    @abstractmethod
    def validate(self, get_model: GetModel) -> ValidationResult:
        """Measure the model on the validation set, if there is one."""


def describe_function(function: Callable[..., Any]) -> str:
    """A user's function, for an `identity`: its name and a digest of its source.

    That is enough to notice another function, and it is the same after a restart.
    """
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        source = ""
    digest = content_digest(np.frombuffer(source.encode(), np.uint8))
    return f"{name_of(function)} {digest[:16]}"
