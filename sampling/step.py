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
    """What a head samples in one step, for each slot."""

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
        """The shape of the logits that a logits hook sees. Empty if there are no logits."""

    def init_carry(self, slots: int, capacity: int, spec: SamplerSpec) -> Carry:
        """Return the carry before any row. It may hold KV caches with this capacity."""

    def embed(self, params: Params, rows: Rows) -> Float[Array, "B branches T D"]:
        """Return the backbone's inputs for `rows`."""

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
        """Sample the row that follows `row` in each slot, and say whether the slot stops."""


@dataclass(frozen=True)
class DecodeConfig:
    """All that is compiled in, apart from shapes."""

    head: Head
    spec: SamplerSpec
    kv_dtype: str = "float32"
    mesh: Mesh | None = None
    backend: Backend | None = None
    # Steps between tests of whether to go on. On a GPU each test is a round trip to the host.
    burst: int = 1

    def shard(self, state: PyTree) -> Any:
        """Constrain `state` to its sharding on the mesh, if there is one."""
        return place_state(state, self.head.backbone, self.mesh)

    def using_backend(self) -> AbstractContextManager[None]:
        """Return a context in which operations use this config's backend, if it has one."""
        return using(self.backend) if self.backend else nullcontext()

    def count_slots(self, cache: "ModelCache") -> int:
        return len(cache.backbone.length) // self.spec.branches


class ModelCache(struct.PyTreeNode):
    """KV caches and recurrent state. The backbone has a row for each branch, slot by slot."""

    backbone: BackboneState
    carry: Carry


class SamplingState(struct.PyTreeNode):
    """Each slot's pending row, settings and progress. All zeros is an idle slot."""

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
    """Return a cache for `slots` requests, with room for `capacity` positions in each branch."""
    head, spec = config.head, config.spec
    backbone = BackboneState.empty(head.backbone, slots * spec.branches, capacity, config.kv_dtype)

    def is_kv_cache(node: Any) -> bool:
        return isinstance(node, KVCache)

    def cast_kv_cache(node: Any) -> Any:
        if not is_kv_cache(node):
            return node
        return jax.tree.map(lambda leaf: leaf.astype(config.kv_dtype), node)

    carry = head.init_carry(slots, capacity, spec)
    carry = jax.tree.map(cast_kv_cache, carry, is_leaf=is_kv_cache)
    return config.shard(ModelCache(backbone, carry))


@jax.jit(static_argnums=(0, 2))
def with_capacity(config: DecodeConfig, cache: ModelCache, capacity: int) -> ModelCache:
    """Return a copy of one slot's cache, with room for `capacity` positions."""
    return config.shard(resized(cache, empty_cache.eval_shape(config, 1, capacity)))


def insert(config: DecodeConfig, batch: Slots, request: Slots, slot: Int[Array, ""]) -> Slots:
    """Return `batch` with `request` in `slot`, and nothing left of the one before it."""

    def put(whole: Array, part: Array) -> Array:
        part = resized(part, jax.ShapeDtypeStruct((len(part), *whole.shape[1:]), whole.dtype))
        return jax.lax.dynamic_update_slice_in_dim(whole, part, slot * len(part), axis=0)

    return config.shard(jax.tree.map(put, batch, request))


@jax.jit(static_argnums=0)
def extract(config: DecodeConfig, batch: Slots, slot: Int[Array, ""]) -> Slots:
    """Return a copy of one slot of `batch`."""
    cache, _ = batch

    def take(whole: Array) -> Array:
        rows_per_slot = len(whole) // config.count_slots(cache)
        return jax.lax.dynamic_slice_in_dim(whole, slot * rows_per_slot, rows_per_slot)

    return config.shard(jax.tree.map(take, batch))


def forward(
    config: DecodeConfig,
    params: Params,
    state: BackboneState,
    rows: Rows,
    n_valid: Int[Array, " B"] | Int[Array, "B branches"],
) -> tuple[BackboneState, Float[Array, "B branches T D"]]:
    """Embed `rows` and run the backbone. Returns its next state, and the hidden states."""
    with config.using_backend():
        embedded = config.head.embed(params, rows)
        _, branches, length, width = embedded.shape
        n_valid = jnp.repeat(n_valid, branches) if n_valid.ndim == 1 else n_valid.reshape(-1)
        sequences = embedded.reshape(-1, length, width)
        backbone = Backbone(config.head.backbone)
        hidden, state = call(backbone, params["backbone"], sequences, state, n_valid)
    return state, hidden.reshape(embedded.shape)


@jax.jit(static_argnums=0)
def prefill(
    config: DecodeConfig,
    params: Params,
    cache: ModelCache,
    rows: Rows,
    n_valid: Int[Array, " B"] | Int[Array, "B branches"],
) -> ModelCache:
    """Return the cache after the first `n_valid` of `rows`.

    A slot that overflows the capacity gets NaN at its next step, and stops there.
    """
    backbone, hidden = forward(config, params, cache.backbone, rows, n_valid)
    n_valid_in_first_branch = n_valid if n_valid.ndim == 1 else n_valid[:, 0]
    with config.using_backend():
        carry = config.head.prefill(params, cache.carry, hidden, rows, n_valid_in_first_branch)
    return config.shard(ModelCache(backbone, carry))


def decode_step(
    config: DecodeConfig, params: Params, cache: ModelCache, state: SamplingState
) -> tuple[ModelCache, SamplingState, Sample]:
    """Feed each running slot's pending row, and sample the next one.

    A slot that overflows the capacity stops with `Stop.NOT_FINITE`.
    """
    spec = config.spec
    step, running = state.step, state.running

    backbone = _apply_state_hook(spec, cache.backbone, state)
    rows = jax.tree.map(lambda leaf: leaf[:, :, None], state.pending)
    backbone, hidden = forward(config, params, backbone, rows, running.astype(jnp.int32))

    seeds = jax.random.wrap_key_data(state.seed, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(seeds, step)
    settings = hooked(spec.hooks.settings, state.settings, step, state.settings)
    with config.using_backend():
        carry, row, stop, log_probability = config.head.sample(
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
        pending=jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], spec.branches, axis=1), row),
        step=step + running,
        running=running & (stop == Stop.RUNNING),
    )
    sampled = Sample(
        carry=None,
        row=row,
        stop=stop.astype(jnp.int32),
        log_probability=log_probability if spec.records else 0.0,
    )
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

    def should_continue(loop: Loop) -> Bool[Array, ""]:
        _, block = loop
        return (block.steps < steps) & ~block.stop.any()

    def advance(loop: Loop) -> Loop:
        (cache, state), block = loop
        was_running = state.running
        cache, state, sampled = decode_step(config, params, cache, state)
        block = _append_to_block(block, sampled, was_running)
        return config.shard((cache, state)), block

    def advance_burst(loop: Loop) -> Loop:
        if config.burst == 1:
            return advance(loop)
        return jax.lax.fori_loop(0, config.burst, lambda _, loop: advance(loop), loop)

    _, state = batch
    start = (batch, _empty_block(state))
    return config.shard(jax.lax.while_loop(should_continue, advance_burst, start))


def _empty_block(state: SamplingState) -> Block:
    slots = len(state.step)
    zeros = jnp.zeros(slots, jnp.int32)
    rows = jax.tree.map(
        lambda leaf: jnp.zeros((BLOCK_STEPS, slots, *leaf.shape[2:]), leaf.dtype), state.pending
    )
    log_probabilities = jnp.zeros((BLOCK_STEPS, slots))
    return Block(rows, log_probabilities, steps=jnp.int32(0), taken=zeros, stop=zeros)


def _append_to_block(block: Block, sampled: Sample, was_running: Bool[Array, " B"]) -> Block:
    rows = jax.tree.map(lambda rows, row: rows.at[block.steps].set(row), block.rows, sampled.row)
    return Block(
        rows=rows,
        log_probabilities=block.log_probabilities.at[block.steps].set(sampled.log_probability),
        taken=block.taken + was_running,
        steps=block.steps + 1,
        stop=block.stop + sampled.stop,
    )


def _apply_state_hook(
    spec: SamplerSpec, backbone: BackboneState, state: SamplingState
) -> BackboneState:
    if not spec.hooks.state:
        return backbone
    by_slot = jax.tree.map(lambda leaf: leaf.reshape(-1, spec.branches, *leaf.shape[1:]), backbone)
    by_slot = hooked(spec.hooks.state, by_slot, state.step, state.settings)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), by_slot)


def _is_backbone_state(node: Any) -> bool:
    return isinstance(node, BackboneState)


def _keep_idle_lengths(before: Carry, after: Carry, running: Bool[Array, " B"]) -> Carry:
    """Return `after` with idle slots' lengths as they were, since a head advances every slot."""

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
