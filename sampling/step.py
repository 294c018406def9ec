"""Prefill and the decode step, for every family: `embed(pending) -> backbone -> sample -> pending`.

A slot holds one request. It has one branch, or two under classifier-free guidance (CFG), and its
branches share each sampled row. Prefill takes all of a prompt but its last row, which is the first
to be pending.

Every function here is pure, and works eagerly and under `jit`, `vmap` and `scan`.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from modeling.backbone import Backbone, BackboneState
from modeling.config import BackboneConfig
from modeling.ops.attention import KVCache
from modeling.ops.dispatch import Backend, using
from modeling.sequences import resized
from modeling.sharding import place_state
from modeling.weights import Params, call
from sampling.settings import SamplerSpec, Settings, Stop, hooked

BLOCK_STEPS = 64

Rows = Any  # a pytree of arrays: token ids, a code for each codebook, latents
Carry = Any  # what a head remembers, as a pytree of arrays with a leading slot axis


class Sample(NamedTuple):
    carry: Carry
    row: Rows
    stop: Int[Array, " B"]
    # Of the row, in the first branch's logits as the model gave them.
    log_probability: Float[Array, " B"] | float = 0.0


class Head(Protocol):
    """What a family adds to the backbone on the device. It must be hashable and hold no arrays."""

    @property
    def backbone(self) -> BackboneConfig: ...

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """What a logits hook is given. Empty if there are no logits."""

    def init_carry(self, slots: int, capacity: int, spec: SamplerSpec) -> Carry: ...

    def embed(self, params: Params, rows: Rows) -> Float[Array, "B branches T D"]: ...

    def prefill(
        self,
        params: Params,
        carry: Carry,
        hidden: Float[Array, "B branches T D"],
        rows: Rows,
        n_valid: Int[Array, " B"],
    ) -> Carry:
        """Update the carry with rows of a prompt that have been through the backbone."""

    def sample(
        self,
        params: Params,
        carry: Carry,
        hidden: Float[Array, "B branches D"],
        row: Rows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        spec: SamplerSpec,
    ) -> Sample:
        """The row that follows `row` in each slot, and its `Stop`."""


@dataclass(frozen=True)
class DecodeConfig:
    """All that is compiled in, apart from shapes."""

    head: Head
    spec: SamplerSpec
    kv_dtype: str = "float32"
    mesh: Mesh | None = None
    backend: Backend | None = None
    # Steps between looks at whether to go on. On a GPU each look is a round trip to the host.
    burst: int = 1

    def placed(self, state: PyTree) -> Any:
        return place_state(state, self.head.backbone, self.mesh)

    def using_backend(self) -> AbstractContextManager[None]:
        """Inside it, operations choose among this config's kernels, if it names any."""
        return using(self.backend) if self.backend else nullcontext()

    def slots_of(self, cache: "ModelCache") -> int:
        return len(cache.backbone.length) // self.spec.branches


class ModelCache(struct.PyTreeNode):
    """KV caches and recurrent state. The backbone has a row for each branch, slot by slot."""

    backbone: BackboneState
    carry: Carry


class SamplingState(struct.PyTreeNode):
    """Where each slot stands. All zeros is an idle slot."""

    pending: Rows
    settings: Settings
    seed: UInt32[Array, "B 2"]
    step: Int[Array, " B"]
    limit: Int[Array, " B"]
    running: Bool[Array, " B"]


Slots = tuple[ModelCache, Any]  # with their `SamplingState`, or with None during prefill


class Block(struct.PyTreeNode):
    """The rows of `steps` steps, of which each slot took the first `taken`."""

    rows: Rows
    log_probabilities: Float[Array, "steps B"]
    steps: Int[Array, ""]
    taken: Int[Array, " B"]
    stop: Int[Array, " B"]


@jax.jit(static_argnums=(0, 1, 2))
def empty_cache(config: DecodeConfig, slots: int, capacity: int) -> ModelCache:
    head, spec = config.head, config.spec
    backbone = BackboneState.empty(head.backbone, slots * spec.branches, capacity, config.kv_dtype)

    def is_cache(node: Any) -> bool:
        return isinstance(node, KVCache)

    def typed(node: Any) -> Any:
        return jax.tree.map(lambda a: a.astype(config.kv_dtype), node) if is_cache(node) else node

    carry = jax.tree.map(typed, head.init_carry(slots, capacity, spec), is_leaf=is_cache)
    return config.placed(ModelCache(backbone, carry))


@jax.jit(static_argnums=(0, 2))
def with_capacity(config: DecodeConfig, cache: ModelCache, capacity: int) -> ModelCache:
    """A copy of one slot's cache."""
    return config.placed(resized(cache, empty_cache.eval_shape(config, 1, capacity)))


def insert(config: DecodeConfig, batch: Slots, one: Slots, slot: Int[Array, ""]) -> Slots:
    """Put a request in a slot, leaving nothing of the one before it."""

    def put(whole: Array, part: Array) -> Array:
        part = resized(part, jax.ShapeDtypeStruct((len(part), *whole.shape[1:]), whole.dtype))
        return jax.lax.dynamic_update_slice_in_dim(whole, part, slot * len(part), axis=0)

    return config.placed(jax.tree.map(put, batch, one))


@jax.jit(static_argnums=0)
def extract(config: DecodeConfig, batch: Slots, slot: Int[Array, ""]) -> Slots:
    def take(whole: Array) -> Array:
        size = len(whole) // config.slots_of(batch[0])
        return jax.lax.dynamic_slice_in_dim(whole, slot * size, size)

    return config.placed(jax.tree.map(take, batch))


def forward(
    config: DecodeConfig,
    params: Params,
    state: BackboneState,
    rows: Rows,
    n_valid: Int[Array, " B"] | Int[Array, "B branches"],
) -> tuple[BackboneState, Float[Array, "B branches T D"]]:
    with config.using_backend():
        x = config.head.embed(params, rows)
        counts = jnp.repeat(n_valid, x.shape[1]) if n_valid.ndim == 1 else n_valid.reshape(-1)
        by_branch = (x.reshape(-1, *x.shape[2:]), state, counts)
        hidden, state = call(Backbone(config.head.backbone), params["backbone"], *by_branch)
    return state, hidden.reshape(x.shape)


@jax.jit(static_argnums=0)
def prefill(
    config: DecodeConfig,
    params: Params,
    cache: ModelCache,
    rows: Rows,
    n_valid: Int[Array, " B"] | Int[Array, "B branches"],
) -> ModelCache:
    with config.using_backend():
        backbone, hidden = forward(config, params, cache.backbone, rows, n_valid)
        first = n_valid if n_valid.ndim == 1 else n_valid[:, 0]
        carry = config.head.prefill(params, cache.carry, hidden, rows, first)
    return config.placed(ModelCache(backbone, carry))


def decode_step(
    config: DecodeConfig, params: Params, cache: ModelCache, state: SamplingState
) -> tuple[ModelCache, SamplingState, Sample]:
    head, spec, step, running = config.head, config.spec, state.step, state.running
    if spec.hooks.state:
        by_slot = jax.tree.map(lambda a: a.reshape(-1, spec.branches, *a.shape[1:]), cache.backbone)
        by_slot = hooked(spec.hooks.state, by_slot, step, state.settings)
        cache = cache.replace(backbone=jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), by_slot))

    rows = jax.tree.map(lambda a: a[:, :, None], state.pending)
    backbone, hidden = forward(config, params, cache.backbone, rows, running.astype(jnp.int32))
    seeds = jax.random.wrap_key_data(state.seed, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(seeds, step)
    settings = hooked(spec.hooks.settings, state.settings, step, state.settings)
    with config.using_backend():
        carry, row, stop, log_probability = head.sample(
            params, cache.carry, hidden[:, :, 0], state.pending, settings, keys, step, spec
        )
    cache = ModelCache(backbone, _keep_idle_lengths(cache.carry, carry, running))

    # An overflow gives the head NaN, but a head need not look for that.
    stop = jnp.where(_has_overflowed(cache, slots=len(step)), Stop.NOT_FINITE, stop)
    is_cut_off = (stop == Stop.RUNNING) & (step + 1 >= state.limit)
    stop = jnp.where(is_cut_off, Stop.LIMIT, stop) * running
    # A weakly typed row would make the next block's inputs differ, and so compile it again.
    row = jax.tree.map(lambda new, old: new.astype(old.dtype), row, state.pending)
    state = state.replace(
        pending=jax.tree.map(lambda a: jnp.repeat(a[:, None], spec.branches, axis=1), row),
        step=step + running,
        running=running & (stop == Stop.RUNNING),
    )
    sampled = Sample(None, row, stop.astype(jnp.int32), log_probability if spec.records else 0.0)
    return cache, state, sampled


def decode_block(
    config: DecodeConfig,
    params: Params,
    batch: tuple[ModelCache, SamplingState],
    steps: Int[Array, ""],
    earlier_stop: Int[Array, " B"],
) -> tuple[tuple[ModelCache, SamplingState], Block]:
    """Take `steps` steps in whole bursts, at most `BLOCK_STEPS`, or until a slot stops.

    A block that is queued behind another takes none if a slot stopped in that one.
    """
    steps = jnp.where(earlier_stop.any(), 0, steps)
    Loop = tuple[tuple[ModelCache, SamplingState], Block]
    slots = len(batch[1].step)

    def goes_on(loop: Loop) -> Bool[Array, ""]:
        return (loop[1].steps < steps) & ~loop[1].stop.any()

    def advance(loop: Loop) -> Loop:
        batch, block = loop
        cache, state, sampled = decode_step(config, params, *batch)
        kept = jax.tree.map(
            lambda kept, new: kept.at[block.steps].set(new),
            (block.rows, block.log_probabilities),
            (sampled.row, sampled.log_probability),
        )
        taken = block.taken + batch[1].running
        block = Block(kept[0], kept[1], block.steps + 1, taken, block.stop + sampled.stop)
        return config.placed((cache, state)), block

    def advance_burst(loop: Loop) -> Loop:
        if config.burst == 1:
            return advance(loop)
        return jax.lax.fori_loop(0, config.burst, lambda _, loop: advance(loop), loop)

    shape, zeros = (BLOCK_STEPS, slots), jnp.zeros(slots, jnp.int32)
    rows = jax.tree.map(lambda a: jnp.zeros((*shape, *a.shape[2:]), a.dtype), batch[1].pending)
    start = Block(rows, jnp.zeros(shape), jnp.int32(0), taken=zeros, stop=zeros)
    return config.placed(jax.lax.while_loop(goes_on, advance_burst, (batch, start)))


def _is_backbone_state(node: Any) -> bool:
    return isinstance(node, BackboneState)


def _keep_idle_lengths(before: Carry, after: Carry, running: Bool[Array, " B"]) -> Carry:
    """`after`, in which idle slots have taken no room. A head cannot tell which slots are idle."""

    def keep(old: Any, new: Any) -> Any:
        if not _is_backbone_state(new):
            return new
        is_running = jnp.repeat(running, len(new.length) // len(running))
        return new.replace(length=jnp.where(is_running, new.length, old.length))

    return jax.tree.map(keep, before, after, is_leaf=_is_backbone_state)


def _has_overflowed(cache: ModelCache, slots: int) -> Bool[Array, " B"]:
    """Whether each slot has overflowed a KV cache, in any branch or in the head's carry."""
    overflowed = jnp.zeros(slots, bool)
    for node in jax.tree.leaves(cache, is_leaf=_is_backbone_state):
        if _is_backbone_state(node):
            # Branch by branch, which fuses where `any` would be a launch on a GPU.
            for in_branch in jnp.unstack(node.has_overflowed.reshape(slots, -1), axis=1):
                overflowed |= in_branch
    return overflowed
