"""Scoring a take, to choose the best of several or to reward it. Higher is better."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from audex_jax import metrics
from audex_jax.audio.clips import Clip, is_silent
from audex_jax.audio.resampling import Samples
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.recognition.whisper import DEFAULT_WHISPER, Whisper, load_whisper
from audex_jax.synthesis.speech import Speech
from audex_jax.text import error_rates
from audex_jax.text.splitting import without_markup

Listen = Callable[[Samples, int], str]  # from samples and their rate to a transcript


@dataclass(frozen=True)
class Scorer:
    """A named function of a `Speech`, which gives None for one that it cannot score."""

    name: str
    score: Callable[[Speech], float | None]
    needs_logprobs: bool = False


def listener_for(judge: StrPath | Whisper | None, language: str | None = None) -> Listen:
    """Return a function that transcribes with the Whisper `judge`.

    With no `language` it is detected in each clip, which takes twice as long.
    """
    if isinstance(judge, Whisper):
        whisper = judge
    else:
        whisper = load_whisper(judge or DEFAULT_WHISPER, dtype="auto")
    whisper.prepare(language or "en")
    return lambda samples, rate: whisper.transcribe((samples, rate), language)


def scorer_for(
    metric: Any,
    role: str,
    load_judge: Callable[[], Listen],
    load_reference: Callable[[], Clip | None],
) -> Scorer:
    """Return the scorer for a metric's name, a function, or a dict from those to their weights.

    The judge and the reference clip are loaded only if `metric` needs them.
    """
    if isinstance(metric, Mapping) and metric:
        weights = {}
        for part, weight in metric.items():
            weights[scorer_for(part, role, load_judge, load_reference)] = weight
        return _weighted_sum(weights)
    if callable(metric) and _takes_one_argument(metric):
        return Scorer(name_of(metric), lambda speech: metrics.as_number(metric(speech), role))
    if callable(metric):
        return _metric_scorer(metrics.users_metric(metric), sign=1, reference=None)
    if not isinstance(metric, str):
        raise InputError(f"{role} should be a metric's name or a function, not {metric!r:.40}")

    name, sign = metrics.direction_of(metric)
    if name in metrics.ERROR_RATES:
        listen = load_judge()
        return Scorer(metric, lambda speech: sign * _error_rate(listen, speech, name))
    built_in = metrics.metric_named(name)
    reference = load_reference() if built_in.needs_reference else None
    if built_in.needs_reference and reference is None:
        raise InputError(f"{name} needs a voice to compare with, as ref_audio or speaker")
    built_in.prepare()
    return _metric_scorer(built_in, sign, reference)


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _error_rate(listen: Listen, speech: Speech, name: str) -> float:
    transcript = "" if is_silent(speech.audio) else listen(speech.audio, speech.sample_rate)
    error_rate = getattr(error_rates, name)
    # Simplifying changes only Chinese, which Whisper writes in either script.
    return error_rate(without_markup(speech.text), transcript, "zh")


def _metric_scorer(metric: metrics.Metric, sign: int, reference: Clip | None) -> Scorer:
    def score(speech: Speech) -> float | None:
        logprob = None if speech.logprobs is None else float(speech.logprobs.mean())
        take = metrics.MeasuredTake(
            speech.audio, speech.sample_rate, speech.text, speech.flags, logprob, reference
        )
        value = metric(take)
        return None if value is None else sign * value

    return Scorer(metric.name, score, needs_logprobs=metric.name == "logprob")


def _weighted_sum(weights: dict[Scorer, Any]) -> Scorer:
    for scorer, weight in weights.items():
        if not isinstance(weight, int | float):
            raise InputError(f"the weight of {scorer.name} should be a number, not {weight!r:.40}")

    def score(speech: Speech) -> float | None:
        total = 0.0
        for scorer, weight in weights.items():
            part = scorer.score(speech)
            if part is None:
                return None
            total += weight * part
        return total

    name = " + ".join(f"{weight} {scorer.name}" for scorer, weight in weights.items())
    return Scorer(name, score, any(scorer.needs_logprobs for scorer in weights))
