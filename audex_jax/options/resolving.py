"""Completing a user's options with a model's defaults, which gives `SpeechOptions`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.sizes import bucket, padded
from audex_jax.options.schema import SCALARS, Options, scalars_in
from audex_jax.options.speech import SpeechOptions
from sampling.declarations import declarations_of
from sampling.settings import Settings

ARRAY_TYPES = {float: np.float32, int: np.int32, bool: np.bool_}
MIN_NOISE_STEPS = 64
SAMPLER_OPTIONS = declarations_of(Settings)
HOST_OPTIONS = declarations_of(SpeechOptions)


def resolve_options(
    overrides: Options,
    defaults: Options,
    model_name: str,
    logits_shape: tuple[int, ...],
    extra_args: Mapping[str, float] | None = None,
) -> SpeechOptions:
    """Return `overrides`, which have been validated, completed with `defaults`.

    The keys of `defaults` are the options that the model supports, and any other is refused.
    """
    if unsupported := [name for name in overrides if name not in defaults]:
        raise InputError(f"{model_name} does not support {', '.join(unsupported)}")
    values = defaults | overrides
    # The default of one may not fit the value that was passed for the other.
    values["min_steps"] = min(values["min_steps"], values["max_steps"])
    if logits_shape:
        _validate_token_options(values, vocab_size=logits_shape[-1])
    host_values = {name: value for name, value in values.items() if name in HOST_OPTIONS}
    return SpeechOptions(
        **host_values,
        sampling=build_settings(values, extra_args),
        scalars=scalars_in(values) | dict(extra_args or {}),
        supported=frozenset(defaults),
    )


def build_settings(values: Options, extra_args: Mapping[str, float] | None = None) -> Settings:
    """Return the sampler's options among `values` as arrays. The others are switched off."""
    arrays: dict[str, Any] = {}
    for name, declaration in SAMPLER_OPTIONS.items():
        value = values.get(name, declaration.default)
        if name in SCALARS and value is not None:
            arrays[name] = np.array(value, ARRAY_TYPES[SCALARS[name].kind])
    if (noise := values.get("noise")) is not None:
        arrays["noise"] = padded(noise, bucket(len(noise), MIN_NOISE_STEPS))
    if extra_args:
        arrays["extra_args"] = {
            name: np.array(value, ARRAY_TYPES[type(value)]) for name, value in extra_args.items()
        }
    return Settings(**arrays)


def _validate_token_options(values: Options, vocab_size: int) -> None:
    if values.get("cfg_scale", 1) < 1:
        raise InputError(
            f"cfg_scale should be from 1 (no guidance) to 10, not {values['cfg_scale']}"
        )
    first = values["allowed_token_min"]
    last = values["allowed_token_max"]
    if first < 0 or last < 0:
        return
    for name in ("allowed_token_max", "allowed_special_token"):
        if values[name] >= vocab_size:
            raise InputError(f"{name} should be below the vocabulary's size, {vocab_size}")
    if last < first and values["allowed_special_token"] < 0:
        raise InputError("allowed_token_max is below allowed_token_min, so no token is allowed")
