"""Speaking while training, and measuring what was said. Several hosts share the measuring."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from audex_jax.api.tts import TTS
from audex_jax.common import hosts
from audex_jax.common.errors import AudexError, CheckpointError, GenerationError
from audex_jax.options.schema import Options
from audex_jax.synthesis.scorers import Scorer
from audex_jax.synthesis.speech import Speech

log = logging.getLogger(__name__)


def generate_takes(tts: TTS, requests: Sequence[Options]) -> list[Speech | None]:
    """Speak `requests`, and return their takes in order.

    A take that gave no audio is returned for its steps. One that gave NaN is None.
    """
    takes: list[Speech | None] = [None] * len(requests)
    for index, outcome in tts.speak_as_completed(requests):
        if isinstance(outcome, GenerationError):
            takes[index] = outcome.speech
        elif isinstance(outcome, AudexError):
            raise outcome
        else:
            takes[index] = outcome
    return takes


def measure_across_hosts(
    measure: Callable[[int], Any], count: int, width: int = 1
) -> Float[np.ndarray, "count width"]:
    """The `width` values that `measure` gives for each index below `count`, with NaN for None.

    Each host measures a share of them, and gets them all.
    """
    values = np.zeros((count, width))
    with hosts.together():
        for index in range(jax.process_index(), count, jax.process_count()):
            values[index] = np.array(measure(index), float)
    # JAX would round float64, so the bits are sent. All hosts but one have zeros at each index.
    bits_by_host = hosts.gathered(values.view(np.uint32))
    return bits_by_host.sum(axis=0, dtype=np.uint32).view(np.float64)


class ValidationJudge:
    """Measures the CER of the takes that are spoken at each validation."""

    def __init__(
        self, tts: TTS, judge: Any, language: str | None = None, protocol: str | None = None
    ) -> None:
        self._tts = tts
        self._judge = judge
        self._rules = {"language": language, "protocol": protocol}
        tts.settings(**self._rules)  # which refuses an unknown one now

    def compute_metrics(self, takes: Sequence[Speech | None]) -> dict[str, float]:
        """The mean `cer`, or nothing if there is no take or no judge."""
        error_rates = measure_across_hosts(lambda index: self._error_rate(takes[index]), len(takes))
        if len(error_rates) == 0 or not np.isfinite(error_rates).all():
            return {}
        return {"cer": float(error_rates.mean())}

    def _error_rate(self, take: Speech | None) -> float | None:
        """A take's CER, which counts for at most 100%."""
        if self._scorer is None:
            return None
        if take is None or "silent" in take.flags:
            return 1.0
        negated_rate = self._scorer.score(take)
        return None if negated_rate is None else -negated_rate

    @cached_property
    def _scorer(self) -> Scorer | None:
        """The scorer of the CER, or None if the default judge cannot be loaded."""
        try:
            return self._tts.scorer("cer", judge=self._judge, **self._rules)
        except CheckpointError as error:
            if self._judge is not None:
                raise
            log.warning("Training goes on without a held-out CER: %s", error)
            return None
