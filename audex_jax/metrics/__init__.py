"""Numbers that describe one utterance: for evaluations, for `best_of`, and as rewards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from audex_jax.audio.clips import Clip, Samples, is_silent
from audex_jax.common.errors import InputError
from audex_jax.common.functions import name_of
from audex_jax.metrics import acoustics, similarity
from audex_jax.options.schema import suggestion
from audex_jax.text.splitting import spoken_size, without_markup

ERROR_RATES = ("cer", "wer")  # these need a judge
LOWER_IS_BETTER = (*ERROR_RATES, "flagged")
SYNONYMS = {"likelihood": "logprob"}


@dataclass(frozen=True)
class MeasuredTake:
    samples: Samples
    rate: int
    text: str
    flags: tuple[str, ...] = ()
    logprob: float | None = None  # the mean over its steps
    reference: Clip | None = None  # a recording of the voice that it should have


@dataclass(frozen=True)
class Metric:
    """`measure` gives None where there is nothing to measure, such as the pitch of a whisper."""

    name: str
    measure: Callable[[MeasuredTake], Any]
    function: Callable[..., Any] | None = None  # the user's, if `measure` calls one
    prepare: Callable[[], str] = lambda: ""  # fails early, and says which version measures
    needs_reference: bool = False

    def __call__(self, utterance: MeasuredTake) -> float | None:
        return as_number(self.measure(utterance), self.name)


def as_number(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if np.size(value) != 1 or np.asarray(value).dtype.kind in "OSUc":
        raise InputError(f"{name} should return a number, not {value!r:.40}")
    return number if math.isfinite(number := float(np.asarray(value).item())) else None


def users_metric(function: Callable[..., Any], name: str | None = None) -> Metric:
    """A function of `(samples, sample_rate, text)`. It is not shown a take with no audio."""

    def measure(own: MeasuredTake) -> Any:
        return function(own.samples.copy(), own.rate, own.text) if len(own.samples) else None

    return Metric(name or name_of(function), measure, function)


def similarity_by(embedder: Callable[[], similarity.Embed]) -> Metric:
    """Silence has no voice, and counts as 0 rather than leaving the mean."""
    compare = cache(lambda: similarity.Similarity(embedder()))

    def measure(own: MeasuredTake) -> float | None:
        if own.reference is None:
            return None
        return 0.0 if is_silent(own.samples) else compare()((own.samples, own.rate), own.reference)

    return Metric("similarity", measure, prepare=lambda: compare().name, needs_reference=True)


def _pace(own: MeasuredTake) -> float | None:
    size = spoken_size(without_markup(own.text))
    return size * own.rate / len(own.samples) if len(own.samples) else None


def _acoustic(name: str, measure: Callable[[Samples, int], Any], library: str) -> Metric:
    return Metric(
        name,
        lambda own: measure(own.samples, own.rate),
        prepare=lambda: f"{library} {version(library)}",
    )


def built_in() -> dict[str, Metric]:
    metrics = (
        Metric("duration", lambda own: len(own.samples) / own.rate),
        Metric("pace", _pace),
        _acoustic("pitch", acoustics.pitch, "librosa"),
        _acoustic("pitch_spread", acoustics.pitch_spread, "librosa"),
        _acoustic("loudness", acoustics.loudness, "pyloudnorm"),
        Metric("flagged", lambda own: bool(own.flags)),
        _acoustic("mos", acoustics.mos, "speechmos"),
        similarity_by(similarity.speaker_model),
        Metric("logprob", lambda own: own.logprob),
    )
    return {metric.name: metric for metric in metrics}


def metric_named(name: str) -> Metric:
    known = built_in()
    if (name := SYNONYMS.get(name, name)) not in known:
        hint = suggestion(name, known) or f"; choose from {', '.join(known)}"
        raise InputError(f"unknown metric {name!r:.40}{hint}")
    return known[name]


def direction_of(name: str) -> tuple[str, int]:
    """The bare name, and 1 if higher is better or else -1. A leading `+` or `-` decides."""
    if name.startswith(("+", "-")):
        return name[1:], 1 if name[0] == "+" else -1
    return name, -1 if name in LOWER_IS_BETTER else 1
