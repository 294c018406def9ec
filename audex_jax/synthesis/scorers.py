"""Scoring a take, to choose the best of several or to reward it. Higher is better."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from audex_jax import metrics
from audex_jax.audio.clips import Clip, Samples, is_silent
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.recognition.whisper import DEFAULT_WHISPER, Whisper, load_whisper
from audex_jax.synthesis.speech import Speech
from audex_jax.text import error_rates
from audex_jax.text.splitting import without_markup

Listen = Callable[[Samples, int], str]


@dataclass(frozen=True)
class Scorer:
    name: str
    score: Callable[[Speech], float | None]
    needs_logprobs: bool = False


def listener_for(judge: StrPath | Whisper | None, language: str | None = None) -> Listen:
    """With no `language` it is detected in each clip, which takes twice as long."""
    if not isinstance(whisper := judge or DEFAULT_WHISPER, Whisper):
        whisper = load_whisper(whisper, dtype="auto")
    whisper.prepare(language or "en")
    return lambda samples, rate: whisper.transcribe((samples, rate), language)


def scorer_for(
    wanted: Any, what: str, listener: Callable[[], Listen], reference: Callable[[], Clip | None]
) -> Scorer:
    """From a metric's name, a function, or a dict from those to their weights."""
    if isinstance(wanted, Mapping) and wanted:
        return _mixed({scorer_for(k, what, listener, reference): v for k, v in wanted.items()})
    if callable(wanted) and _takes_a_speech(wanted):
        return Scorer(name_of(wanted), lambda speech: metrics.as_number(wanted(speech), what))
    if callable(wanted):
        return _by_metric(metrics.users_metric(wanted), 1, None)
    if not isinstance(wanted, str):
        raise InputError(f"{what} should be a metric's name or a function, not {wanted!r:.40}")
    name, sign = metrics.direction_of(wanted)
    if name in metrics.ERROR_RATES:
        listen = listener()
        return Scorer(wanted, lambda speech: sign * _error_rate(listen, speech, name))
    metric = metrics.metric_named(name)
    if (clip := reference() if metric.needs_reference else None) is None and metric.needs_reference:
        raise InputError(f"{name} needs a voice to compare with, as ref_audio or speaker")
    metric.prepare()
    return _by_metric(metric, sign, clip)


def _takes_a_speech(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _error_rate(listen: Listen, speech: Speech, unit: str) -> float:
    heard = "" if is_silent(speech.audio) else listen(speech.audio, speech.sample_rate)
    # Simplifying changes only Chinese, which Whisper writes in either script.
    return getattr(error_rates, unit)(without_markup(speech.text), heard, "zh")


def _by_metric(metric: metrics.Metric, sign: int, reference: Clip | None) -> Scorer:
    def score(own: Speech) -> float | None:
        logprob = None if own.logprobs is None else float(own.logprobs.mean())
        fields = (own.audio, own.sample_rate, own.text, own.flags, logprob, reference)
        return None if (value := metric(metrics.MeasuredTake(*fields))) is None else sign * value

    return Scorer(metric.name, score, needs_logprobs=metric.name == "logprob")


def _mixed(weights: dict[Scorer, Any]) -> Scorer:
    for scorer, weight in weights.items():
        if not isinstance(weight, int | float):
            raise InputError(f"the weight of {scorer.name} should be a number, not {weight!r:.40}")

    def score(speech: Speech) -> float | None:
        total = 0.0
        for scorer, weight in weights.items():
            if (part := scorer.score(speech)) is None:
                return None
            total += weight * part
        return total

    name = " + ".join(f"{weight} {scorer.name}" for scorer, weight in weights.items())
    return Scorer(name, score, any(scorer.needs_logprobs for scorer in weights))
