"""Every option of `speak`, its range, and how a family's defaults complete a request."""

import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.languages import language_code
from sampling.settings import Hooks, Settings

Options = dict[str, Any]

MAX_COUNT = 2**24
MAX_WINDOW = 2**15


@dataclass(frozen=True)
class Number:
    kind: type
    low: float
    high: float
    excludes_low: bool = False

    def check(self, name: str, value: Any) -> Any:
        if getattr(value, "shape", None) == ():
            value = value.item()
        if self.kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        is_number = isinstance(value, numbers.Integral if self.kind is int else numbers.Real)
        if is_number and not isinstance(value, bool):
            is_above = value > self.low if self.excludes_low else value >= self.low
            if is_above and value <= self.high:
                return self.kind(value)
        noun = "a whole number" if self.kind is int else "a number"
        span = f"above {self.low} and at most" if self.excludes_low else f"from {self.low} to"
        raise InputError(f"{name} should be {noun} {span} {self.high}, not {value!r:.40}")


@dataclass(frozen=True)
class Switch:
    kind: type = bool

    def check(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} should be True or False, not {value!r:.40}")
        return bool(value)


POSITIVE_COUNT = Number(int, 1, MAX_COUNT)
SCALARS: dict[str, Number | Switch] = {
    "cfg_scale": Number(float, 0, 10),
    "cfg_start": Number(int, 0, MAX_COUNT),
    "cfg_end": Number(int, 0, MAX_COUNT),
    "cfg_time_start": Number(float, 0, 1),
    "cfg_time_end": Number(float, 0, 1),
    "cfg_rescale": Number(float, 0, 1),
    "temperature": Number(float, 0, 100),
    "top_k": Number(int, 0, MAX_COUNT),
    "top_p": Number(float, 0, 1, excludes_low=True),
    "min_p": Number(float, 0, 1),
    "seed": Number(int, 0, 2**64 - 1),
    "max_steps": POSITIVE_COUNT,
    "min_steps": Number(int, 0, MAX_COUNT),
    "max_steps_per_char": Number(float, 0, 1000),
    "repetition_penalty": Number(float, 0, 100, excludes_low=True),
    "repetition_window": Number(int, 0, MAX_WINDOW),
    "allowed_token_min": Number(int, -1, MAX_COUNT),
    "allowed_token_max": Number(int, -1, MAX_COUNT),
    "allowed_special_token": Number(int, -1, MAX_COUNT),
    "repetition_aware_sampling": Switch(),
    "repetition_aware_window": Number(int, 0, MAX_WINDOW),
    "repetition_aware_threshold": Number(int, 0, MAX_WINDOW),
    "compact_sorted_multinomial": Switch(),
    "codebook_top_k": Number(int, 0, MAX_COUNT),
    "sigma": Number(float, 0, 10),
    "solver_steps": Number(int, 1, 256),
    "stop_threshold": Number(float, 0, 1),
    "retries": Number(int, 0, 100),
    "best_of": Number(int, 1, 256),
    "split": Switch(),
    "normalize_loudness": Switch(),
}
VOICE_OPTIONS = (
    "speaker",
    "ref_audio",
    "ref_text",
    "ref_frames",
    "ref_words",
    "speaker_embedding",
    "instruction",
    "previous_takes",
)
KNOWN = (*SCALARS, *VOICE_OPTIONS, "noise", "language", "negative_prompt")
# `speak` takes these as well.
NOT_SETTINGS = ("preset", "hooks", "state", "judge", "select", "logprobs")

_ONE_FOR_EACH_TEXT = ("speaker", "ref_text", "ref_audio", "instruction", "negative_prompt")
_NOT_THE_SAMPLERS = ("cfg_scale", "codebook_top_k", "sigma", "stop_threshold")
SAMPLER_DEFAULTS: Options = {
    own.name: own.default
    for own in fields(Settings)
    if own.name not in _NOT_THE_SAMPLERS and own.default is not None
} | {"seed": 0}
GUIDANCE_DEFAULTS: Options = dict.fromkeys(
    ("cfg_start", "cfg_end", "cfg_rescale", "negative_prompt")
)
_EXTRA_ARGS: dict[type, Number | Switch] = {
    bool: Switch(),
    int: Number(int, -(2**31), 2**31 - 1),
    float: Number(float, -math.inf, math.inf),
}
AUDIO_DEFAULTS: Options = {"seed": 0, "split": False, "max_steps_per_char": 0.0, "retries": 0}
SPEECH_DEFAULTS: Options = AUDIO_DEFAULTS | {"split": True, "best_of": 1, "language": None}
CLONING_DEFAULTS: Options = dict.fromkeys(("speaker", "ref_audio", "ref_text"))


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else POSITIVE_COUNT.check(name, value)


def suggestion(word: str, known: Any) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def extra_args_of(hooks: Any) -> dict[str, Number | Switch]:
    """The user's own numbers that these hooks declare. Each has the type of its default."""
    if not isinstance(hooks, Hooks | None):
        raise InputError(f"hooks should be an audex_jax.Hooks, not {type(hooks).__name__}")
    if hooks and not isinstance(hooks.extra_args, Mapping):
        raise InputError("extra_args should be a dict from names to their defaults")
    kinds = {}
    for name, default in hooks.extra_args.items() if hooks else ():
        if name in (*KNOWN, *NOT_SETTINGS, "text", "step", "time") or not str(name).isidentifier():
            raise InputError(f"{name!r:.40} cannot be the name of an extra arg; choose another")
        kind = type(np.asarray(default).tolist())
        kinds[name] = _EXTRA_ARGS.get(kind, _EXTRA_ARGS[float])
        kinds[name].check(name, default)
    return kinds


def numeric(options: Options) -> Options:
    """The numeric options that are set, the user's own included."""
    own = {name: value for name, value in options.items() if name in SCALARS and value is not None}
    return own | options.get("extra_args", {})


def checked(given: Mapping[str, Any]) -> Options:
    """The options that were really given, as plain numbers. None means left out."""
    options = {}
    for name, value in given.items():
        if name not in KNOWN:
            raise InputError(
                f"unknown option {name}{suggestion(str(name), {*KNOWN, *NOT_SETTINGS} - {name})}"
            )
        if value is not None:
            options[name] = SCALARS[name].check(name, value) if name in SCALARS else value
    if "language" in options:
        options["language"] = language_code(options["language"])
    low, high = options.get("min_steps", 0), options.get("max_steps", math.inf)
    if low > high:
        raise InputError(f"min_steps ({low}) is above max_steps ({high})")
    for start, end in (("cfg_start", "cfg_end"), ("cfg_time_start", "cfg_time_end")):
        if options.get(start, 0) > options.get(end, math.inf):
            raise InputError(f"{start} ({options[start]}) is above {end} ({options[end]})")
    return options


def completed(
    given: Options, defaults: Options, model: str, logits_shape: tuple[int, ...]
) -> Options:
    """`given` over `defaults`, whose keys are the options that the model can honour."""
    if refused := [name for name in given if name not in defaults]:
        raise InputError(f"{model} does not support {', '.join(refused)}")
    options = defaults | given
    options["min_steps"] = min(options["min_steps"], options["max_steps"])  # a default may not fit
    if not logits_shape:
        return options
    if options.get("cfg_scale", 1) < 1:
        raise InputError(
            f"cfg_scale should be from 1 (no guidance) to 10, not {options['cfg_scale']}"
        )
    vocab_size = logits_shape[-1]
    low, high = options["allowed_token_min"], options["allowed_token_max"]
    special = options["allowed_special_token"]
    if low >= 0 and high >= 0:
        if max(high, special) >= vocab_size:
            name = "allowed_token_max" if high >= vocab_size else "allowed_special_token"
            raise InputError(f"{name} should be below the vocabulary's size, {vocab_size}")
        if high < low and special < 0:
            raise InputError("allowed_token_max is below allowed_token_min, so no token is allowed")
    return options


def one_request_each(texts: Any, options: Mapping[str, Any]) -> list[Options]:
    """The arguments of `speak` for each text, with lists of values spread over the texts."""
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise InputError("texts should be a list of strings, or of dicts of speak's arguments")
    requests = [dict(text) if isinstance(text, Mapping) else {"text": text} for text in texts]
    extra_args = extra_args_of(options.get("hooks"))
    for name, value in options.items():
        if name in SCALARS or name in extra_args:
            is_spread = isinstance(value, list | tuple | range) or np.ndim(value) == 1
        else:
            is_spread = name in _ONE_FOR_EACH_TEXT and isinstance(value, list)
        values = list(value) if is_spread else [value] * len(requests)
        if len(values) != len(requests):
            raise InputError(f"{name} has {len(values)} values for {len(requests)} texts")
        for request, own in zip(requests, values, strict=True):
            request.setdefault(name, own)
    return requests
