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
MAX_CPU_SLOTS, MAX_ACCELERATOR_SLOTS = 32, 256
NARROW_BATCH, WIDE_BATCH = 4, 16  # of prompts in a prefill, and of clips in the codec
SLOT_STEP = 8
# Of the spare memory: what the slots may take, and what one prefill or one call of the codec may.
SLOTS_SHARE, STAGE_SHARE = 2 / 3, 1 / 6
# A new cache has room for a sentence, so most requests finish without it growing. Every step reads
# all of it, which costs a lone request little and a full batch a third of its time.
ROOM_ALONE, ROOM_IN_BATCH = 320, 192


class Shapes:
    """An `online` engine has fewer, since it compiles them all before the first request."""

    def __init__(self, runtime: Runtime, batch_size: int | None, online: bool) -> None:
        self._runtime, self._batch_size, self.online = runtime, batch_size, online
        self.is_on_cpu = runtime.backend.platform == "cpu"
        self._widest_stage = WIDE_BATCH

    @cached_property
    def spare_bytes(self) -> int:
        """On each device. It is measured at the first job, when the voices have been encoded."""
        return working_bytes(self._runtime.mesh, size_in_bytes(self._runtime.params))

    @property
    def slots_budget(self) -> float:
        """The bytes that the states of all batches may take on each device."""
        return SLOTS_SHARE * self.spare_bytes

    def capacity(self, length: int) -> int:
        if not self.online:
            return bucket(length, LONG_CHUNK)
        return 512 if length <= 512 else bucket(length, 2048)

    def capacities(self, longest: int) -> list[int]:
        return sorted({self.capacity(n) for n in (*range(1, longest, LONG_CHUNK), longest)})

    def batch_capacity(self, jobs: Sequence[Job], is_alone: bool = False) -> int:
        """Room for the next burst of each job, and for a sentence after each prompt."""
        room = ROOM_ALONE if is_alone else ROOM_IN_BATCH
        return self.capacity(max(job.positions_wanted(room) for job in jobs))

    def slots(self, count: int, most: int, *, shrinks: bool = False) -> int:
        """For `count` jobs. A size that is only passed through is seldom worth its compiling."""
        if self.online or shrinks:
            size = 4 ** math.ceil(math.log2(count) / 2)
            size = most if 2 * size > most else size
        else:
            size = min(bucket(count), round_up(count, SLOT_STEP), most)
        return 1 if count == 1 or size == 1 else slots_for(size, self._runtime.mesh)

    def fitting_slots(self, config: DecodeConfig, capacity: int, budget: float) -> int:
        """How many slots take at most `budget` bytes on each device. One is always tried."""
        shards = data_shards(config.mesh)
        on_each_shard = int(budget // state_bytes(config, shards, capacity))
        if on_each_shard > SLOT_STEP:
            on_each_shard -= on_each_shard % SLOT_STEP
        return max(on_each_shard * shards, 1)

    def most_slots(self, waiting: Sequence[Job]) -> int:
        """The batch size that was asked for, or else what fits memory for the shortest job."""
        if self._batch_size:
            return self._batch_size
        config = waiting[0].config
        capacity = min(self.batch_capacity([job]) for job in waiting)
        useful = MAX_CPU_SLOTS if self.is_on_cpu else MAX_ACCELERATOR_SLOTS
        fitting = self.fitting_slots(config, capacity, self.slots_budget)
        most = min(useful * data_shards(config.mesh), fitting)
        # Even waves, so that the last one does not run mostly empty.
        waves = math.ceil(len(waiting) / most)
        if waves == 1:
            return most
        return min(most, round_up(math.ceil(len(waiting) / waves), SLOT_STEP))

    def prefill_width(self, config: DecodeConfig, chunk_size: int, capacity: int) -> int:
        """How many prompts share a call of prefill."""
        most = NARROW_BATCH
        if chunk_size == SHORT_CHUNK and not (self.online or self.is_on_cpu):
            most = min(bucket(self._batch_size or WIDE_BATCH), WIDE_BATCH)
        # Each prompt's state is held in the call's batch, and again as it is taken out.
        return self._stage_width(most, item_bytes=2 * state_bytes(config, 1, capacity))

    def prefill_slots(
        self, config: DecodeConfig, chunk_size: int, capacity: int, count: int
    ) -> int:
        """The size of the next call of prefill, when `count` prompts wait for such a chunk."""
        if count == 1:
            return 1
        width = self.prefill_width(config, chunk_size, capacity)
        # An accelerator fills a call with padding sooner than it reads its weights again.
        fewest = width if self.is_on_cpu else max(width // 4, 2)
        return width if count >= fewest else 1

    def codec_width(self, decoder: CodecRunner, capacity: int) -> int:
        """How many clips share a call of the codec."""
        most = NARROW_BATCH if self.online or decoder.platform == "cpu" else WIDE_BATCH
        return self._stage_width(most, decoder.clip_bytes(capacity))

    def narrow_stages(self, refused_width: int) -> None:
        """Make later calls narrower than one for which the device had no memory."""
        self._widest_stage = refused_width // 2

    def _stage_width(self, most: int, item_bytes: int) -> int:
        budget = STAGE_SHARE * self.spare_bytes
        return widest_batch(min(most, self._widest_stage), item_bytes, budget)


@lru_cache(256)
def state_bytes(config: DecodeConfig, slots: int, capacity: int) -> int:
    """What a batch's caches and recurrent states take on each device."""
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
