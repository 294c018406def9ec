"""What may differ between requests: settings are data, and only a `SamplerSpec` is compiled in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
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


Step = Int[Array, ""]


@dataclass(frozen=True)
class Hooks:
    """Pure functions `(value, step) -> value`, traced into the decode step.

    Each sees one request and its own step count, which starts at 0. `state` changes the backbone's
    state before the step, `settings` the settings for this step alone, and `logits` the logits
    after guidance and before any filter.
    """

    state: Callable[[BackboneState, Step], BackboneState] | None = None
    settings: Callable[[Settings, Step], Settings] | None = None
    logits: Callable[[Float[Array, "... V"], Step], Float[Array, "... V"]] | None = None


def hooked(hook: Callable[[Any, Step], Any] | None, value: PyTree, step: Int[Array, " B"]) -> Any:
    """`value` after `hook` has seen each slot of it."""
    if hook is None:
        return value
    changed = jax.vmap(hook)(value, step)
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


class Stop(IntEnum):
    RUNNING = 0
    EOS = 1
    AUDIO_END = 2
    NOT_FINITE = 3
    LIMIT = 4
