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
from audex_jax.common.languages import language_code
from audex_jax.options.schema import Options
from audex_jax.synthesis.scorers import Listen, listener_for
from audex_jax.synthesis.speech import Speech
from audex_jax.text.error_rates import cer
from audex_jax.text.splitting import without_markup

log = logging.getLogger(__name__)


def takes_of(tts: TTS, requests: Sequence[Options]) -> list[Speech | None]:
    """In order. A take that gave no audio is kept for its steps; one that gave NaN is None."""
    takes: dict[int, Speech | None] = {}
    for index, outcome in tts.speak_as_completed(requests):
        if isinstance(outcome, AudexError) and not isinstance(outcome, GenerationError):
            raise outcome
        takes[index] = outcome.speech if isinstance(outcome, GenerationError) else outcome
    return [takes[index] for index in range(len(requests))]


def measured(measure: Callable[[int], float | None], count: int) -> Float[np.ndarray, " count"]:
    """`measure` of each index, or NaN. Every host gets the same values."""
    values = np.zeros(count)
    with hosts.together():
        for index in range(jax.process_index(), count, jax.process_count()):
            values[index] = np.nan if (value := measure(index)) is None else value
    return hosts.gathered(values.view(np.uint32)).sum(axis=0, dtype=np.uint32).view(float)


class HeldOutJudge:
    def __init__(self, judge: Any, language: str | None = None) -> None:
        self._judge, self._language = judge, language and language_code(language)

    def figures(self, takes: Sequence[Speech | None]) -> dict[str, float]:
        """The mean CER, in which a take counts for at most 100%."""

        def error_rate(index: int) -> float | None:
            if not self._listen:
                return None
            if not (own := takes[index]) or "silent" in own.flags:
                return 1.0
            return min(
                cer(without_markup(own.text), self._listen(own.audio, own.sample_rate), "zh"), 1
            )

        rates = measured(error_rate, len(takes))
        return {"cer": float(rates.mean())} if len(rates) and np.isfinite(rates).all() else {}

    @cached_property
    def _listen(self) -> Listen | None:
        try:
            return (
                self._judge if callable(self._judge) else listener_for(self._judge, self._language)
            )
        except CheckpointError as error:
            if self._judge is not None:
                raise
            log.warning("Training goes on without a held-out CER: %s", error)
            return None
