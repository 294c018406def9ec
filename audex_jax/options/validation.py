"""Checking the options that a user passes, before any model is known."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.languages import language_code
from audex_jax.common.suggestions import suggestion
from audex_jax.options.bounds import Number, Switch
from audex_jax.options.schema import OPTIONS, REQUEST_OPTIONS, SCALARS, Options
from sampling.settings import Hooks

INTERVALS = (
    ("min_steps", "max_steps"),
    ("cfg_start", "cfg_end"),
    ("cfg_time_start", "cfg_time_end"),
)
RESERVED_NAMES = (*OPTIONS, "text", "step", "time")
EXTRA_ARG_BOUNDS: dict[type, Number | Switch] = {
    bool: Switch(),
    int: Number(int, -(2**31), 2**31 - 1),
    float: Number(float, -math.inf, math.inf),
}


def validate_options(arguments: Mapping[str, Any]) -> Options:
    """Return the options that are not None, with each scalar as a plain number."""
    options = {}
    for name, value in arguments.items():
        if name not in OPTIONS or name in REQUEST_OPTIONS:
            hint = suggestion(str(name), set(OPTIONS) - {name})
            raise InputError(f"unknown option {name}{hint}")
        if value is not None:
            options[name] = SCALARS[name].check(name, value) if name in SCALARS else value
    if "language" in options:
        options["language"] = language_code(options["language"])
    for start, end in INTERVALS:
        if start in options and end in options and options[start] > options[end]:
            raise InputError(f"{start} ({options[start]}) is above {end} ({options[end]})")
    return options


def extra_args_of(hooks: Any) -> dict[str, Number | Switch]:
    """Return the bounds of the numbers that `hooks` declare. Each has the type of its default."""
    if hooks is None:
        return {}
    if not isinstance(hooks, Hooks):
        raise InputError(f"hooks should be an audex_jax.Hooks, not {type(hooks).__name__}")
    if not isinstance(hooks.extra_args, Mapping):
        raise InputError("extra_args should be a dict from names to their defaults")
    bounds = {}
    for name, default in hooks.extra_args.items():
        if name in RESERVED_NAMES or not str(name).isidentifier():
            raise InputError(f"{name!r:.40} cannot be the name of an extra arg; choose another")
        python_type = type(np.asarray(default).tolist())
        bounds[name] = EXTRA_ARG_BOUNDS.get(python_type, EXTRA_ARG_BOUNDS[float])
        bounds[name].check(name, default)
    return bounds


def arguments_per_text(texts: Any, options: Mapping[str, Any]) -> list[Options]:
    """Return the arguments of `speak` for each text, with lists of values spread over the texts."""
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise InputError("texts should be a list of strings, or of dicts of speak's arguments")
    requests = [dict(text) if isinstance(text, Mapping) else {"text": text} for text in texts]
    extra_args = extra_args_of(options.get("hooks"))
    for name, value in options.items():
        if name in SCALARS or name in extra_args:
            is_per_text = isinstance(value, list | tuple | range) or np.ndim(value) == 1
        else:
            is_per_text = name in OPTIONS and OPTIONS[name].is_per_text and isinstance(value, list)
        values = list(value) if is_per_text else [value] * len(requests)
        if len(values) != len(requests):
            raise InputError(f"{name} has {len(values)} values for {len(requests)} texts")
        for request, value_for_text in zip(requests, values, strict=True):
            request.setdefault(name, value_for_text)
    return requests
