"""The interface between the trainer and what it optimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Float, PyTree

from audex_jax.api.tts import TTS
from audex_jax.synthesis.speech import Speech
from audex_jax.training.run_record import History
from audex_jax.training.splits import Splits
from audex_jax.training.trials import Trial
from modeling.weights import Params

LossAndMetrics = tuple[Float[Array, ""], dict[str, Float[Array, ""]]]
# Gives the model with the weights of this step. That may copy them all, so it is done on demand.
GetModel = Callable[[], TTS]
Fits = Callable[[PyTree], bool]  # whether a micro-batch's pass has room in memory


class StepContext(NamedTuple):
    """What the trainer offers for building a step's batch."""

    get_model: GetModel
    fits: Fits
    history: History


class StepBatch(NamedTuple):
    """What one step learns from, and what was measured in making it."""

    micro_batches: list[PyTree]
    num_tokens: int  # of prompts and speech, without padding
    metrics: dict[str, float]


class ValidationResult(NamedTuple):
    """The metrics on the validation set, and the speech that was made for them."""

    metrics: dict[str, float]
    samples: Sequence[Speech] = ()


class Objective(ABC):
    """The data and the loss of one kind of training."""

    splits: Splits
    num_iterations = 1  # the updates on each step's batch

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What decides the result, besides the weights, the data and the recipe."""

    @abstractmethod
    def build_batch(self, step: int, context: StepContext) -> StepBatch:
        """Build what `step` learns from. To be resumable, it depends only on these arguments."""

    @abstractmethod
    def loss(self, params: Params, micro_batch: PyTree) -> LossAndMetrics:
        """The micro-batch's share of its step's loss, and of any other metrics."""

    @abstractmethod
    def validate(self, get_model: GetModel) -> ValidationResult:
        """Measure the model on the validation set, if there is one."""

    def try_custom_loss(self, frozen: Params | None, trained: Params) -> Trial | None:
        """What the user's loss gives for fixed inputs, if there is such a loss."""
        return None

    def check_resumable(self) -> None:
        """Raise if what the objective keeps in the folder shows that to hold another run."""
        return
