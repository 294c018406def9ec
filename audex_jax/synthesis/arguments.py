"""From the keyword arguments of `speak` to a family's `SpeechOptions`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.families.abilities import SupportsArrayOptions
from audex_jax.families.base import Family
from audex_jax.options.bounds import Switch
from audex_jax.options.presets import without_preset
from audex_jax.options.resolving import resolve_options
from audex_jax.options.schema import REQUEST_OPTIONS, Options
from audex_jax.options.speech import SpeechOptions
from audex_jax.options.validation import extra_args_of, validate_options
from audex_jax.synthesis.state import State
from audex_jax.text.protocols import protocol_named
from audex_jax.text.splitting import check_text


def resolve_arguments(
    family: Family[Any], arguments: Mapping[str, Any], deployed: Options | None = None
) -> SpeechOptions:
    """Check `arguments`, and complete them.

    What they leave out comes from their preset, then from `deployed`, and then from the family.
    """
    arguments = without_preset(arguments)
    request_options = {name: arguments.pop(name, None) for name in REQUEST_OPTIONS}
    extra_args = _pop_extra_args(arguments, request_options["hooks"])
    overrides = (deployed or {}) | validate_options(arguments)
    if isinstance(family, SupportsArrayOptions):
        overrides = family.parse_array_options(overrides)

    name = family.repository.name
    logits_shape = family.head.logits_shape
    options = resolve_options(overrides, family.defaults(overrides), name, logits_shape, extra_args)
    request_options["logprobs"] = Switch().check("logprobs", request_options["logprobs"] or False)
    options = replace(options, **request_options)

    if options.negative_prompt is not None:
        check_text(options.negative_prompt, "negative_prompt")
    if options.protocol is not None:
        protocol_named(options.protocol)
    if options.logprobs and not logits_shape:
        raise InputError(f"{name} does not support logprobs: it samples no tokens")
    if not isinstance(options.state, State | None):
        raise InputError(
            f"state should come from tts.state, not be a {type(options.state).__name__}"
        )
    return options


def _pop_extra_args(arguments: Options, hooks: Any) -> dict[str, float]:
    """Take the numbers that `hooks` declare out of `arguments`, and fill in their defaults."""
    extra_args = {}
    for name, bounds in extra_args_of(hooks).items():
        value = arguments.pop(name, None)
        extra_args[name] = bounds.check(name, hooks.extra_args[name] if value is None else value)
    return extra_args
