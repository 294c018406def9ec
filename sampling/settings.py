"""What may differ between requests: settings are data, and only a `SamplerSpec` is compiled in."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

import jax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from modeling.backbone import BackboneState


class Settings(struct.PyTreeNode):
    """One value for each slot; a hook sees one slot's. The defaults switch everything off."""

    cfg_scale: Float[Array, "*B"] | float = 1.0
    temperature: Float[Array, "*B"] | float = 1.0
    top_k: Int[Array, "*B"] | int = 0
    top_p: Float[Array, "*B"] | float = 1.0
    min_p: Float[Array, "*B"] | float = 0.0
    min_steps: Int[Array, "*B"] | int = 0
    repetition_penalty: Float[Array, "*B"] | float = 1.0
    repetition_window: Int[Array, "*B"] | int = 64
    allowed_token_min: Int[Array, "*B"] | int = -1
    allowed_token_max: Int[Array, "*B"] | int = -1
    allowed_special_token: Int[Array, "*B"] | int = -1
    repetition_aware_sampling: Bool[Array, "*B"] | bool = False
    repetition_aware_window: Int[Array, "*B"] | int = 10
    repetition_aware_threshold: Int[Array, "*B"] | int = 1
    compact_sorted_multinomial: Bool[Array, "*B"] | bool = False
    codebook_top_k: Int[Array, "*B"] | int = 0
    sigma: Float[Array, "*B"] | float = 0.0
    stop_threshold: Float[Array, "*B"] | float = 0.5
    noise: Float[Array, "*B steps patch L"] | None = None  # each step's start, if it is not sampled
    # These are compiled in only if they are given.
    cfg_start: Int[Array, "*B"] | int | None = None
    cfg_end: Int[Array, "*B"] | int | None = None
    cfg_time_start: Float[Array, "*B"] | float | None = None
    cfg_time_end: Float[Array, "*B"] | float | None = None
    cfg_rescale: Float[Array, "*B"] | float | None = None
    extra_args: dict[str, Array] | None = None  # the user's own numbers, for hooks


Step = Int[Array, ""]


@dataclass(frozen=True)
class Hooks:
    """Pure functions that are traced into the decode step.

    Each sees one request and its own step count, which starts at 0.

    Args:
        state: `(state, step)` gives the backbone's state before the step.
        settings: `(settings, step)` gives the settings for this step alone.
        logits: `(logits, step)` gives the logits after guidance and before any filter.
        guidance: `(conditional, unconditional, step)` gives the guided logits, or for Ming the
            guided velocity. It may also take `cfg_scale`, and for Ming `time`, by name.
        extra_args: Numbers of your own, with their defaults. A hook takes one by its name, and
            `speak` takes it as an option, so a new value compiles nothing.
    """

    state: Callable[..., BackboneState] | None = None
    settings: Callable[..., Settings] | None = None
    logits: Callable[..., Float[Array, "... V"]] | None = None
    guidance: Callable[..., Float[Array, "... N"]] | None = None
    extra_args: Mapping[str, float] = field(default_factory=dict, hash=False)


def keywords_of(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that `function` has a parameter for."""
    if not offered:
        return {}
    parameters = inspect.signature(function).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def call_hook(hook: Callable[..., Any], /, *values: Any, **offered: Any) -> Any:
    return hook(*values, **keywords_of(hook, offered))


def hooked(
    hook: Callable[..., Any] | None, value: PyTree, step: Int[Array, " B"], settings: Settings
) -> Any:
    """`value` after `hook` has seen each slot of it."""
    if hook is None:
        return value
    changed = jax.vmap(partial(call_hook, hook))(value, step, **settings.extra_args or {})
    return jax.tree.map(lambda old, new: new.astype(old.dtype), value, changed)


@dataclass(frozen=True)
class SamplerSpec:
    """The static side of a request. Requests with equal specs share a batch and a program."""

    branches: int = 1
    top_k_bucket: int = 0  # how many of the best logits are sorted; 0 if no filter needs that
    window: int = 0  # how many past tokens are kept
    masks_vocab: bool = False
    codes_only: bool = False  # the allowed range lies among the codec's tokens
    resamples: bool = False
    compacts: bool = False
    records: bool = False  # the log-probability of what is sampled
    solver_steps: int = 0
    noise_steps: int = 0  # the padded length of `Settings.noise`
    # Hooks compare by what they compute, so a function whose globals changed is a new one.
    hooks: Hooks = field(default=Hooks(), compare=False)
    hooks_digest: str = ""
    given: tuple[str, ...] = ()  # which of the settings that may be None are not, and extra args


class Stop(IntEnum):
    RUNNING = 0
    EOS = 1
    AUDIO_END = 2
    NOT_FINITE = 3
    LIMIT = 4
