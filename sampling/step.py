"""The decode loop, for every family: `embed(pending) -> backbone -> draw -> pending`.

A slot is one request. It has one lane, or two when guided, and its lanes share each drawn row.
Prefill reads all of a prompt but its last row, which is the first to be pending.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from modeling.backbone import Backbone, BackboneState
from modeling.config import BackboneConfig
from modeling.jit import PlatformJit
from modeling.ops.attention import KVCache
from modeling.ops.dispatch import Backend, using
from modeling.sequences import grow
from modeling.sharding import place_state
from modeling.weights import Params, call
from sampling.settings import Plan, Settings, Stop, hooked

BLOCK_STEPS = 64

Rows = Any  # a pytree of arrays: token ids, a code for each codebook, latents
Carry = Any  # what a head remembers, as a pytree of arrays with a leading slot axis


class Draw(NamedTuple):
    carry: Carry
    row: Rows
    stop: Int[Array, " B"]
    # Of the row, in the first lane's logits as the model gave them.
    log_probability: Float[Array, " B"] | float = 0.0


class Task(Protocol):
    """What a family adds to the backbone on the device. It must be hashable and hold no arrays."""

    @property
    def backbone(self) -> BackboneConfig: ...

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """What a logits hook is given. Empty if there are no logits, and so no second lane."""

    def init_carry(self, slots: int, capacity: int, plan: Plan) -> Carry: ...

    def embed(self, params: Params, rows: Rows) -> Float[Array, "B lanes T D"]: ...

    def absorb(
        self,
        params: Params,
        carry: Carry,
        hidden: Float[Array, "B lanes T D"],
        rows: Rows,
        n_valid: Int[Array, " B"],
    ) -> Carry:
        """Take note of rows of a prompt, which the backbone has just read."""

    def draw(
        self,
        params: Params,
        carry: Carry,
        hidden: Float[Array, "B lanes D"],
        row: Rows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        plan: Plan,
    ) -> Draw:
        """The row that follows `row` in each slot, and its `Stop`."""


@dataclass(frozen=True)
class Program:
    """All that is compiled in, apart from shapes."""

    task: Task
    plan: Plan
    kv_dtype: str = "float32"
    mesh: Mesh | None = None
    backend: Backend | None = None
    # Steps between looks at whether to go on. On a GPU each look is a round trip to the host.
    burst: int = 1

    def placed(self, state: PyTree, slots: int) -> Any:
        return place_state(state, self.task.backbone, slots, self.mesh)


class Memory(struct.PyTreeNode):
    """What has been read so far. The backbone has a row for each lane, slot by slot."""

    backbone: BackboneState
    carry: Carry


class Cursor(struct.PyTreeNode):
    """Where each slot stands. All zeros is an idle slot."""

    pending: Rows
    settings: Settings
    seed: UInt32[Array, "B 2"]
    step: Int[Array, " B"]
    limit: Int[Array, " B"]
    running: Bool[Array, " B"]


class Block(struct.PyTreeNode):
    """The rows of `steps` steps, of which each slot took the first `taken`."""

    rows: Rows
    log_probabilities: Float[Array, "steps B"]
    steps: Int[Array, ""]
    taken: Int[Array, " B"]
    stop: Int[Array, " B"]


@jax.jit(static_argnums=(0, 1, 2))
def empty_memory(program: Program, slots: int, capacity: int) -> Memory:
    task, plan = program.task, program.plan
    backbone = BackboneState.empty(task.backbone, slots * plan.lanes, capacity, program.kv_dtype)

    def is_cache(node: Any) -> bool:
        return isinstance(node, KVCache)

    def typed(node: Any) -> Any:
        return jax.tree.map(lambda a: a.astype(program.kv_dtype), node) if is_cache(node) else node

    carry = jax.tree.map(typed, task.init_carry(slots, capacity, plan), is_leaf=is_cache)
    return program.placed(Memory(backbone, carry), slots)


@jax.jit(static_argnums=(0, 2, 3))
def with_capacity(program: Program, memory: Memory, slots: int, capacity: int) -> Memory:
    """A copy of `memory` with more room."""
    return program.placed(grow(memory, empty_memory.eval_shape(program, slots, capacity)), slots)


def read(
    program: Program, params: Params, state: BackboneState, rows: Rows, n_valid: Int[Array, " B"]
) -> tuple[BackboneState, Float[Array, "B lanes T D"]]:
    x = program.task.embed(params, rows)
    by_lane = (x.reshape(-1, *x.shape[2:]), state, jnp.repeat(n_valid, x.shape[1]))
    hidden, state = call(Backbone(program.task.backbone), params["backbone"], *by_lane)
    return state, hidden.reshape(x.shape)


@partial(PlatformJit, static_argnums=0, donate_argnums=2)
def prefill(
    program: Program, params: Params, memory: Memory, rows: Rows, n_valid: Int[Array, " B"]
) -> Memory:
    with using(program.backend):
        backbone, hidden = read(program, params, memory.backbone, rows, n_valid)
        carry = program.task.absorb(params, memory.carry, hidden, rows, n_valid)
    return program.placed(Memory(backbone, carry), len(n_valid))


@jax.jit(static_argnums=0, donate_argnums=1)
def seat(
    program: Program, batch: tuple[Memory, Cursor], one: tuple[Memory, Cursor], slot: Int[Array, ""]
) -> tuple[Memory, Cursor]:
    """Put a request in a slot, leaving nothing of the one before it."""

    def put(whole: Array, part: Array) -> Array:
        part = grow(part, jax.ShapeDtypeStruct((len(part), *whole.shape[1:]), whole.dtype))
        return jax.lax.dynamic_update_slice_in_dim(whole, part, slot * len(part), axis=0)

    return program.placed(jax.tree.map(put, batch, one), len(batch[1].step))


def decode_step(
    program: Program, params: Params, memory: Memory, cursor: Cursor
) -> tuple[Memory, Cursor, Draw]:
    task, plan, step, running = program.task, program.plan, cursor.step, cursor.running
    if plan.hooks.state:
        by_slot = jax.tree.map(lambda a: a.reshape(-1, plan.lanes, *a.shape[1:]), memory.backbone)
        by_slot = hooked(plan.hooks.state, by_slot, step)
        memory = memory.replace(backbone=jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), by_slot))

    rows = jax.tree.map(lambda a: a[:, :, None], cursor.pending)
    backbone, hidden = read(program, params, memory.backbone, rows, running.astype(jnp.int32))
    seeds = jax.random.wrap_key_data(cursor.seed, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(seeds, step)
    settings = hooked(plan.hooks.settings, cursor.settings, step)
    carry, row, stop, log_probability = task.draw(
        params, memory.carry, hidden[:, :, 0], cursor.pending, settings, keys, step, plan
    )

    is_cut_off = (stop == Stop.RUNNING) & (step + 1 >= cursor.limit)
    stop = jnp.where(is_cut_off, Stop.LIMIT, stop) * running
    cursor = cursor.replace(
        pending=jax.tree.map(lambda a: jnp.repeat(a[:, None], plan.lanes, axis=1), row),
        step=step + running,
        running=running & (stop == Stop.RUNNING),
    )
    drawn = Draw(None, row, stop.astype(jnp.int32), log_probability if plan.records else 0.0)
    return Memory(backbone, carry), cursor, drawn


@partial(PlatformJit, static_argnums=0, donate_argnums=2)
def decode_block(
    program: Program,
    params: Params,
    batch: tuple[Memory, Cursor],
    steps: Int[Array, ""],
    earlier_stop: Int[Array, " B"],
) -> tuple[tuple[Memory, Cursor], Block]:
    """Take `steps` steps in whole bursts, at most `BLOCK_STEPS`, or until a slot stops.

    A block that is queued behind another takes none if a slot stopped in that one.
    """
    steps = jnp.where(earlier_stop.any(), 0, steps)
    Loop = tuple[tuple[Memory, Cursor], Block]
    slots = len(batch[1].step)

    def goes_on(loop: Loop) -> Bool[Array, ""]:
        return (loop[1].steps < steps) & ~loop[1].stop.any()

    def advance(loop: Loop) -> Loop:
        batch, block = loop
        with using(program.backend):
            memory, cursor, drawn = decode_step(program, params, *batch)
        kept = jax.tree.map(
            lambda kept, new: kept.at[block.steps].set(new),
            (block.rows, block.log_probabilities),
            (drawn.row, drawn.log_probability),
        )
        taken = block.taken + batch[1].running
        block = Block(kept[0], kept[1], block.steps + 1, taken, block.stop + drawn.stop)
        return program.placed((memory, cursor), slots), block

    def advance_burst(loop: Loop) -> Loop:
        if program.burst == 1:
            return advance(loop)
        return jax.lax.fori_loop(0, program.burst, lambda _, loop: advance(loop), loop)

    shape, zeros = (BLOCK_STEPS, slots), jnp.zeros(slots, jnp.int32)
    rows = jax.tree.map(lambda a: jnp.zeros((*shape, *a.shape[2:]), a.dtype), batch[1].pending)
    start = Block(rows, jnp.zeros(shape), jnp.int32(0), taken=zeros, stop=zeros)
    return program.placed(jax.lax.while_loop(goes_on, advance_burst, (batch, start)), slots)
