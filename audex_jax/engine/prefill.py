"""Chunked prefill, of several prompts at a time and of no prefix twice."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.backend.memory import is_out_of_memory
from audex_jax.common.caching import BoundedCache, content_digest
from audex_jax.common.sizes import padded
from audex_jax.engine import programs
from audex_jax.engine.jobs import Job, Prompt, charged
from audex_jax.engine.resizing import Size
from audex_jax.engine.runtime import Runtime, chunks, prefill_capacity, prefill_config
from audex_jax.engine.shapes import Shapes
from sampling import step
from sampling.step import DecodeConfig, ModelCache


class PromptChunk(NamedTuple):
    start: int
    end: int
    size: int  # with its padding
    capacity: int
    key: Hashable  # equal for chunks that give the same cache
    kept_in: BoundedCache[ModelCache] | None


class Prefill:
    """A prompt on its way into a cache, up to its last row, which the first decode step takes.

    A chunk always ends where the shared prefix does, so a kept prefix cannot change the result.
    """

    def __init__(
        self,
        job: Job,
        sections: Sequence[tuple[int, BoundedCache[ModelCache] | None]],
        capacity_for: Callable[[int], int],
    ) -> None:
        """`sections` are where each part of the prompt ends, and what keeps the cache there."""
        self.job, self.config, self.chunks = job, prefill_config(job.config), list[PromptChunk]()
        self.cache: Any
        self.cache, start = job.head_start or (None, 0)
        origin = (self.config, job.prompt.shared, job.head_start and id(self.cache))
        for end, keeper in sections:
            for first, last, size in chunks(start, end):
                key = (origin, capacity_for(end), content_digest(job.prompt.span(0, last)))
                is_kept = last == end and not job.head_start
                own = PromptChunk(
                    first, last, size, capacity_for(end), key, keeper if is_kept else None
                )
                self.chunks.append(own)
            start = max(start, end)
        if not self.chunks and self.cache is None:
            self.cache = step.empty_cache(self.config, 1, capacity_for(1))

    def skip_what_is_kept(self) -> None:
        for index, chunk in reversed(list(enumerate(self.chunks))):
            if chunk.kept_in is not None and (cache := chunk.kept_in.find(chunk.key)):
                self.cache, self.chunks = cache, self.chunks[index + 1 :]
                return


def advance(runtime: Runtime, prefills: Sequence[Prefill], shapes: Shapes) -> int:
    """Run the first one's next chunk, and others' that fit in. Returns the chunk's size."""
    for prefill in prefills:
        prefill.skip_what_is_kept()
    if not (unfinished := [own for own in prefills if own.chunks and not own.job.is_done]):
        return 0
    config, (_, _, size, capacity, *_) = unfinished[0].config, unfinished[0].chunks[0]
    by_key: dict[Hashable, list[Prefill]] = {}
    for own in unfinished:
        if (own.config, own.chunks[0].size, own.chunks[0].capacity) == (config, size, capacity):
            by_key.setdefault(own.chunks[0].key, []).append(own)
    slots = shapes.prefill_slots(config, size, capacity, len(by_key))
    groups = list(by_key.values())[:slots]
    jobs, leaders = [own.job for group in groups for own in group], [own[0] for own in groups]

    with charged("prefill", *jobs):
        spans = [(own.job.prompt, own.chunks[0].start, own.chunks[0].end) for own in leaders]
        earlier = [leader.cache for leader in leaders]
        try:
            caches = run(runtime, config, earlier, spans, size, Size(slots, capacity))
            jax.block_until_ready(caches)
        except Exception as error:
            if slots == 1 or not is_out_of_memory(error):
                raise
            shapes.narrow_stages(slots)
            return size  # the chunks stay due
        for group, cache in zip(groups, caches, strict=True):
            for own in group:
                own.cache, chunk = cache, own.chunks.pop(0)
            if chunk.kept_in is not None:
                chunk.kept_in.put(chunk.key, cache)
    return size


def cache_after(runtime: Runtime, job: Job, length: int) -> ModelCache:
    """The cache after the first `length` rows of a job's prompt, as generation would have it."""
    sections = [(job.prompt.shared, runtime.prefixes), (length, None)]
    prefill = Prefill(job, sections, prefill_capacity)
    shapes = Shapes(runtime, batch_size=1, online=False)
    while advance(runtime, [prefill], shapes):
        pass
    if job.error:
        raise job.error
    return prefill.cache


def run(
    runtime: Runtime,
    config: DecodeConfig,
    caches: Sequence[ModelCache | None],
    spans: Sequence[tuple[Prompt, int, int]],
    chunk_size: int,
    size: Size,
) -> list[ModelCache]:
    """Each cache after its span of rows. The ones that are given stay as they are."""
    if size.slots == 1 and caches[0]:
        batch = step.with_capacity(config, caches[0], size.capacity)
    else:
        batch = step.empty_cache(config, *size)
        for slot, cache in enumerate(caches):
            if cache:
                batch, _ = programs.insert(config, (batch, None), (cache, None), np.int32(slot))
    pad = partial(padded, size=chunk_size, axis=1)
    parts = (prompt.span(start, end) for prompt, start, end in spans)
    rows = jax.tree.map(lambda *own: np.stack(list(map(pad, own))), *parts)
    n_valid = np.stack([prompt.n_valid(start, end) for prompt, start, end in spans])
    n_valid = n_valid[:, 0] if (n_valid == n_valid[:, :1]).all() else n_valid
    rows, n_valid = jax.tree.map(partial(padded, size=size.slots), (rows, n_valid))
    batch = programs.prefill(config, runtime.params, batch, rows, n_valid)
    if size.slots == 1:
        return [batch]
    return [step.extract(config, (batch, None), np.int32(slot))[0] for slot in range(len(caches))]
