"""The few batch sizes and cache capacities for which the engine compiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.sharding import Mesh

from audex_jax.backend.memory import batch_budget
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.sizes import bucket, data_shards, round_up, slots_for
from audex_jax.engine.jobs import Job
from audex_jax.engine.runtime import LONG_CHUNK, prefill_config
from sampling import step

MAX_DEFAULT_SLOTS = 32
# A new cache has room for a sentence, so most requests finish without it growing. Every step reads
# all of it, which costs a lone request little and a full batch a third of its time.
ROOM_ALONE, ROOM_IN_BATCH = 320, 192


@dataclass(frozen=True)
class Shapes:
    """An `online` engine has fewer, since it compiles them all before the first request."""

    batch_size: int | None
    mesh: Mesh | None
    online: bool

    def capacity(self, length: int) -> int:
        if not self.online:
            return bucket(length, LONG_CHUNK)
        return 512 if length <= 512 else bucket(length, 2048)

    def capacities(self, longest: int) -> list[int]:
        return sorted({self.capacity(n) for n in (*range(1, longest, LONG_CHUNK), longest)})

    def batch_capacity(self, jobs: Sequence[Job], slots: int) -> int:
        room, burst = ROOM_ALONE if slots == 1 else ROOM_IN_BATCH, jobs[0].config.burst
        expected = (len(job.prompt) + min(job.limit, room) for job in jobs)
        return self.capacity(max(*expected, *(job.length + burst - 1 for job in jobs)))

    def slots(self, count: int, most: int, *, shrinks: bool = False) -> int:
        """For `count` jobs. A size that is only passed through is seldom worth its compiling."""
        if self.online or shrinks:
            size = 4 ** math.ceil(math.log2(count) / 2)
            size = most if 2 * size > most else size
        else:
            size = min(bucket(count), round_up(count, 8), most)
        return 1 if count == 1 or size == 1 else slots_for(size, self.mesh)

    def most_slots(self, waiting: Sequence[Job]) -> int:
        """The batch size that was asked for, or else what fits memory."""
        if self.batch_size:
            return self.batch_size
        # Any job may run to its limit, and a cache that grows is briefly held twice.
        capacity = self.capacity(max(len(job.prompt) + job.limit for job in waiting))
        slot = step.empty_cache.eval_shape(prefill_config(waiting[0].config), 1, capacity)
        fitting = batch_budget(self.mesh) // (2 * size_in_bytes(slot))
        most = min(MAX_DEFAULT_SLOTS, bucket(fitting + 1) // 2 or 1) * data_shards(self.mesh)
        # Even waves, so that the last one does not run mostly empty.
        waves = math.ceil(len(waiting) / most)
        return most if waves == 1 else min(most, round_up(math.ceil(len(waiting) / waves), 8))
