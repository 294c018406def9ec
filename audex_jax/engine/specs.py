"""Choosing the `SamplerSpec` that is compiled in for a request's options."""

from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.sizes import bucket
from audex_jax.engine.hooks import TracedHooks, check_signatures, trace_hooks
from audex_jax.options.speech import SpeechOptions
from sampling.heads.token import TokenHead
from sampling.settings import Hooks, SamplerSpec, Settings, call_hook
from sampling.step import Head

MIN_TOP_K_BUCKET = 32
MIN_WINDOW = 64


def spec_for(head: Head, options: SpeechOptions) -> SamplerSpec:
    """Return the least machinery that serves `options`, and whatever their hooks make of them."""
    hooks = options.hooks or Hooks()
    check_signatures(hooks)
    varied = _settings_varied_by(hooks, options.sampling)
    _validate_hooks(head, hooks, varied, options)
    if head.logits_shape:
        spec = _token_spec(head, options.sampling, varied)
        if hooks.guidance:
            spec = replace(spec, branches=2)
    else:
        spec = _flow_spec(options)
    spec = replace(spec, optional_settings=_optional_settings_in(options.sampling))
    if hooks == Hooks():
        return spec
    traced = trace_hooks_of(head, options, spec.branches)
    return replace(spec, hooks=hooks, hooks_digest=traced.compiled)


def trace_hooks_of(head: Head, options: SpeechOptions, branches: int) -> TracedHooks:
    """Trace the hooks of `options`, to tell them from other hooks."""
    settings = options.sampling.replace(noise=None)  # whose length must not tell them apart
    return trace_hooks(head, options.hooks or Hooks(), branches, settings)


def _validate_hooks(head: Head, hooks: Hooks, varied: set[str], options: SpeechOptions) -> None:
    if hooks.guidance and "cfg_scale" not in options.supported:
        raise InputError("this model does not support a guidance hook: it has no guidance")
    if unset := {name for name in varied if getattr(options.sampling, name) is None}:
        raise InputError(f"the settings hook changes {min(unset)}, so give it as an option too")
    if unsupported := varied - options.supported - {"noise", "extra_args"}:
        raise InputError(
            f"the settings hook changes {min(unsupported)}, which this model does not support"
        )
    if hooks.logits and not head.logits_shape:
        raise InputError("this model does not support a logits hook: it has no logits")
    if windows := varied & {"repetition_window", "repetition_aware_window"}:
        raise InputError(f"a hook cannot change {min(windows)}; give it as an option")


def _token_spec(head: Head, settings: Settings, varied: set[str]) -> SamplerSpec:
    def may_be_on(name: str, is_on: Any) -> bool:
        return name in varied or bool(is_on)

    vocab_size = head.logits_shape[-1]
    if settings.top_k > 0 and "top_k" not in varied:
        top_k_bucket = min(bucket(int(settings.top_k), MIN_TOP_K_BUCKET), vocab_size)
    elif "top_k" in varied or may_be_on("top_p", settings.top_p < 1):
        top_k_bucket = vocab_size
    else:
        top_k_bucket = 0

    resamples = may_be_on("repetition_aware_sampling", settings.repetition_aware_sampling)
    window = 0
    if may_be_on("repetition_penalty", settings.repetition_penalty != 1):
        window = int(settings.repetition_window)
    if resamples:
        window = max(window, int(settings.repetition_aware_window))

    codes_only = False
    if isinstance(head, TokenHead) and not varied & {"allowed_token_min", "allowed_token_max"}:
        ends = (int(settings.allowed_token_min), int(settings.allowed_token_max))
        codes_only = all(end in head.head_rows for end in ends)

    return SamplerSpec(
        branches=2 if may_be_on("cfg_scale", settings.cfg_scale > 1) else 1,
        top_k_bucket=top_k_bucket,
        window=bucket(window, MIN_WINDOW) if window else 0,
        masks_vocab=may_be_on("allowed_token_min", settings.allowed_token_min >= 0),
        codes_only=codes_only,
        resamples=resamples,
        compacts=may_be_on("compact_sorted_multinomial", settings.compact_sorted_multinomial),
    )


def _flow_spec(options: SpeechOptions) -> SamplerSpec:
    noise = options.sampling.noise
    return SamplerSpec(
        # Without a negative prompt, the unconditional velocity needs no pass of the backbone.
        branches=1 if options.negative_prompt is None else 2,
        solver_steps=options.solver_steps,
        noise_steps=0 if noise is None else len(noise),
    )


def _optional_settings_in(settings: Settings) -> tuple[str, ...]:
    """Return the names of the settings that may be None and are not, and of the extra args."""
    optional = [field.name for field in fields(Settings) if field.default is None]
    names = [name for name in optional if getattr(settings, name) is not None]
    for name, value in (settings.extra_args or {}).items():
        names.append(f"{name} {value.dtype}")
    return tuple(sorted(names))


def _settings_varied_by(hooks: Hooks, settings: Settings) -> set[str]:
    """Return the names of the settings that the settings hook replaces."""
    varied: set[str] = set()

    def probe(before: Settings, step: jax.Array) -> None:
        assert hooks.settings
        extra_args = before.extra_args or {}
        after = call_hook(hooks.settings, before, step, **extra_args)
        if not isinstance(after, Settings):
            raise InputError(
                "the settings hook must return settings, as from settings.replace(...)"
            )
        for field in fields(Settings):
            if getattr(after, field.name) is not getattr(before, field.name):
                varied.add(field.name)

    if hooks.settings:
        jax.eval_shape(probe, settings, np.int32(0))
    return varied
