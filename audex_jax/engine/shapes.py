"""The few batch sizes and cache capacities for which the engine compiles, and which of them fit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import jax

from audex_jax.backend.memory import working_bytes
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.sizes import bucket, data_shards, round_up, slots_for, widest_batch
from audex_jax.engine.codec import CodecRunner
from audex_jax.engine.jobs import Job
from audex_jax.engine.runtime import LONG_CHUNK, SHORT_CHUNK, Runtime, prefill_config
from modeling.sharding import state_shardings
from sampling import step
from sampling.step import DecodeConfig

# Past these a step is bound by arithmetic, so a wider batch gives no more audio.
MAX_CPU_SLOTS = 32
MAX_ACCELERATOR_SLOTS = 256
# Of prompts in a prefill, and of clips in the codec.
NARROW_BATCH = 4
WIDE_BATCH = 16
SLOT_STEP = 8
# Of the spare memory: what the slots may take, and what one prefill or one call of the codec may.
SLOTS_SHARE = 2 / 3
STAGE_SHARE = 1 / 6
# A new cache has room for a sentence, so most requests finish without it growing. Every step reads
# all of it, which costs a lone request little and a full batch a third of its time.
ROOM_ALONE = 320
ROOM_IN_BATCH = 192


class Shapes:
    """Chooses the sizes of batches, caches and calls, from a few that fit memory.

    An `online` engine has fewer, since it compiles them all before the first request.
    """

    def __init__(self, runtime: Runtime, batch_size: int | None, online: bool) -> None:
        self._runtime = runtime
        self._batch_size = batch_size
        self.online = online
        self.is_on_cpu = runtime.backend.platform == "cpu"
        self._widest_stage = WIDE_BATCH

    @cached_property
    def spare_bytes(self) -> int:
        """Each device's spare memory, measured at the first job, when the voices are encoded."""
        return working_bytes(self._runtime.mesh, size_in_bytes(self._runtime.params))

    @property
    def slots_budget(self) -> float:
        """The bytes that the states of all batches may take on each device."""
        return SLOTS_SHARE * self.spare_bytes

    def capacity(self, length: int) -> int:
        """Return the capacity of a cache that holds `length` positions."""
        if not self.online:
            return bucket(length, LONG_CHUNK)
        return 512 if length <= 512 else bucket(length, 2048)

    def capacities(self, longest: int) -> list[int]:
        """Return every capacity that lengths up to `longest` take."""
        lengths = [*range(1, longest, LONG_CHUNK), longest]
        return sorted({self.capacity(length) for length in lengths})

    def batch_capacity(self, jobs: Sequence[Job], is_alone: bool = False) -> int:
        """Return a capacity for the next burst of each job, and a sentence after each prompt."""
        room = ROOM_ALONE if is_alone else ROOM_IN_BATCH
        return self.capacity(max(job.positions_needed(room) for job in jobs))

    def slots(self, count: int, max_jobs: int, *, shrinks: bool = False) -> int:
        """Return the slots of a batch for `count` jobs, where `max_jobs` would fit."""
        if self.online or shrinks:  # a size that is only passed through is seldom worth compiling
            size = 4 ** math.ceil(math.log2(count) / 2)
            if 2 * size > max_jobs:
                size = max_jobs
        else:
            size = min(bucket(count), round_up(count, SLOT_STEP), max_jobs)
        if count == 1 or size == 1:
            return 1
        return slots_for(size, self._runtime.mesh)

    def fitting_slots(self, config: DecodeConfig, capacity: int, budget: float) -> int:
        """Return how many slots take at most `budget` bytes on each device, and at least 1."""
        shards = data_shards(config.mesh)
        on_each_shard = int(budget // state_bytes(config, shards, capacity))
        if on_each_shard > SLOT_STEP:
            on_each_shard -= on_each_shard % SLOT_STEP
        return max(on_each_shard * shards, 1)

    def max_slots(self, waiting: Sequence[Job]) -> int:
        """Return the batch size that was asked for, or else what fits for the shortest job."""
        if self._batch_size:
            return self._batch_size
        config = waiting[0].config
        capacity = min(self.batch_capacity([job]) for job in waiting)
        useful = MAX_CPU_SLOTS if self.is_on_cpu else MAX_ACCELERATOR_SLOTS
        fitting = self.fitting_slots(config, capacity, self.slots_budget)
        widest = min(useful * data_shards(config.mesh), fitting)
        # Even waves, so that the last one does not run mostly empty.
        waves = math.ceil(len(waiting) / widest)
        if waves == 1:
            return widest
        return min(widest, round_up(math.ceil(len(waiting) / waves), SLOT_STEP))

    def prefill_width(self, config: DecodeConfig, chunk_size: int, capacity: int) -> int:
        """Return how many prompts share a call of prefill."""
        widest = NARROW_BATCH
        if chunk_size == SHORT_CHUNK and not (self.online or self.is_on_cpu):
            widest = min(bucket(self._batch_size or WIDE_BATCH), WIDE_BATCH)
        # Each prompt's state is held in the call's batch, and again as it is taken out.
        return self._stage_width(widest, item_bytes=2 * state_bytes(config, 1, capacity))

    def prefill_slots(
        self, config: DecodeConfig, chunk_size: int, capacity: int, count: int
    ) -> int:
        """Return the slots of the next prefill, when `count` prompts wait for such a chunk."""
        if count == 1:
            return 1
        width = self.prefill_width(config, chunk_size, capacity)
        # An accelerator fills a call with padding sooner than it reads its weights again.
        min_count = width if self.is_on_cpu else max(width // 4, 2)
        return width if count >= min_count else 1

    def codec_width(self, decoder: CodecRunner, capacity: int) -> int:
        """Return how many clips share a call of the codec."""
        widest = NARROW_BATCH if self.online or decoder.platform == "cpu" else WIDE_BATCH
        return self._stage_width(widest, decoder.clip_bytes(capacity))

    def narrow_stages(self, refused_width: int) -> None:
        """Make later calls narrower than one for which the device had no memory."""
        self._widest_stage = refused_width // 2

    def _stage_width(self, widest: int, item_bytes: int) -> int:
        budget = STAGE_SHARE * self.spare_bytes
        return widest_batch(min(widest, self._widest_stage), item_bytes, budget)


@lru_cache(256)
def state_bytes(config: DecodeConfig, slots: int, capacity: int) -> int:
    """Return the bytes that a batch's caches and recurrent states take on each device."""
    unsharded = replace(prefill_config(config), mesh=None)
    cache = step.empty_cache.eval_shape(unsharded, slots, capacity)
    if not config.mesh:
        return size_in_bytes(cache)
    shardings = state_shardings(cache, config.head.backbone, config.mesh)
    pairs = zip(jax.tree.leaves(cache), jax.tree.leaves(shardings), strict=True)
    return sum(
        math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf, sharding in pairs
    )
