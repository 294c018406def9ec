"""From resolved options to a request's arrays and to the `SamplerSpec` that is compiled in."""

from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.sizes import bucket, padded
from audex_jax.engine.hooks import check_signatures, trace_hooks
from audex_jax.options.schema import SCALARS, Options
from sampling.heads.token import TokenHead
from sampling.settings import Hooks, SamplerSpec, Settings, call_hook
from sampling.step import Head

ARRAY_TYPES = {float: np.float32, int: np.int32, bool: np.bool_}
MIN_TOP_K_BUCKET, MIN_WINDOW, MIN_NOISE = 32, 64, 64


def settings_for(options: Options) -> Settings:
    values: dict[str, Any] = {
        own.name: np.array(value, ARRAY_TYPES[SCALARS[own.name].kind])
        for own in fields(Settings)
        if own.name in SCALARS and (value := options.get(own.name, own.default)) is not None
    }
    if (noise := options.get("noise")) is not None:
        values["noise"] = padded(noise, bucket(len(noise), MIN_NOISE))
    if extra_args := options.get("extra_args"):
        values["extra_args"] = {k: np.array(v, ARRAY_TYPES[type(v)]) for k, v in extra_args.items()}
    return Settings(**values)


def spec_for(head: Head, options: Options, hooks: Hooks | None = None) -> SamplerSpec:
    """The least machinery that serves these options, and whatever a hook may make of them."""
    hooks, settings = hooks or Hooks(), settings_for(options)
    check_signatures(hooks)
    if hooks.guidance and "cfg_scale" not in options:
        raise InputError("this model does not support a guidance hook: it has no guidance")
    varied = _settings_varied_by(hooks, settings)
    if unset := {name for name in varied if getattr(settings, name) is None}:
        raise InputError(f"the settings hook changes {min(unset)}, so give it as an option too")
    if foreign := varied - set(options) - {"noise"}:
        raise InputError(
            f"the settings hook changes {min(foreign)}, which this model does not support"
        )
    if hooks.logits and not head.logits_shape:
        raise InputError("this model does not support a logits hook: it has no logits")
    if fixed := varied & {"repetition_window", "repetition_aware_window"}:
        raise InputError(f"a hook cannot change {min(fixed)}; give it as an option")
    if head.logits_shape:
        spec = _token_spec(settings, varied, head.logits_shape[-1])
        spec = replace(spec, branches=2) if hooks.guidance else spec
        if isinstance(head, TokenHead) and not varied & {"allowed_token_min", "allowed_token_max"}:
            ends = (int(settings.allowed_token_min), int(settings.allowed_token_max))
            spec = replace(spec, codes_only=all(end in head.head_rows for end in ends))
    else:
        noise_steps = 0 if settings.noise is None else len(settings.noise)
        branches = 1 + (options.get("negative_prompt") is not None)
        spec = SamplerSpec(branches, solver_steps=options["solver_steps"], noise_steps=noise_steps)
    optional = (own.name for own in fields(Settings) if own.default is None)
    given = [name for name in optional if getattr(settings, name) is not None]
    given += [f"{name} {value.dtype}" for name, value in (settings.extra_args or {}).items()]
    spec = replace(spec, given=tuple(sorted(given)))
    if hooks == Hooks():
        return spec
    traced = trace_hooks(head, hooks, spec.branches, probe_settings(options))
    return replace(spec, hooks=hooks, hooks_digest=traced.compiled)


def probe_settings(options: Options) -> Settings:
    """What hooks are traced with to tell them apart: only its structure counts."""
    return settings_for(options | {"noise": None})


def _token_spec(settings: Settings, varied: set[str], vocab_size: int) -> SamplerSpec:
    def may_be_on(name: str, is_on: Any) -> bool:
        return name in varied or bool(is_on)

    if settings.top_k > 0 and "top_k" not in varied:
        top_k_bucket = min(bucket(int(settings.top_k), MIN_TOP_K_BUCKET), vocab_size)
    else:
        top_k_bucket = vocab_size * may_be_on("top_p", settings.top_p < 1 or "top_k" in varied)
    penalises = may_be_on("repetition_penalty", settings.repetition_penalty != 1)
    resamples = may_be_on("repetition_aware_sampling", settings.repetition_aware_sampling)
    window = int(
        max(penalises * settings.repetition_window, resamples * settings.repetition_aware_window)
    )
    return SamplerSpec(
        branches=2 if may_be_on("cfg_scale", settings.cfg_scale > 1) else 1,
        top_k_bucket=top_k_bucket,
        window=window and bucket(window, MIN_WINDOW),
        masks_vocab=may_be_on("allowed_token_min", settings.allowed_token_min >= 0),
        resamples=resamples,
        compacts=may_be_on("compact_sorted_multinomial", settings.compact_sorted_multinomial),
    )


def _settings_varied_by(hooks: Hooks, settings: Settings) -> set[str]:
    varied: set[str] = set()

    def probe(before: Settings, step: jax.Array) -> None:
        assert hooks.settings
        after = call_hook(hooks.settings, before, step, **before.extra_args or {})
        if not isinstance(after, Settings):
            raise InputError(
                "the settings hook must return settings, as from settings.replace(...)"
            )
        names = (field.name for field in fields(Settings))
        varied.update(name for name in names if getattr(after, name) is not getattr(before, name))

    if hooks.settings:
        jax.eval_shape(probe, settings, np.int32(0))
    return varied
