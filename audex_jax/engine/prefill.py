"""Chunked prefill, of several prompts at a time and of no prefix twice."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from cachetools import LRUCache
from jaxtyping import Int

from audex_jax.backend.memory import is_out_of_memory
from audex_jax.common.caching import content_digest
from audex_jax.common.sizes import padded
from audex_jax.engine import programs
from audex_jax.engine.jobs import Job, Prompt, fail_on_error, timed
from audex_jax.engine.resizing import Size
from audex_jax.engine.runtime import Runtime, chunks, prefill_capacity, prefill_config
from audex_jax.engine.shapes import Shapes
from sampling import step
from sampling.step import DecodeConfig, ModelCache, Rows

PrefixCache: TypeAlias = "LRUCache[Hashable, ModelCache]"
PromptSpan: TypeAlias = tuple[Prompt, int, int]  # a prompt, and the start and end of some rows


class PromptSection(NamedTuple):
    """A part of a prompt, and where the state after it is cached, if anywhere."""

    end: int
    prefix_cache: "PrefixCache | None"


class PromptChunk(NamedTuple):
    """The rows of a prompt that one call of prefill takes."""

    start: int
    end: int
    size: int  # with its padding
    capacity: int
    key: Hashable  # equal for chunks that give the same state
    prefix_cache: "PrefixCache | None"  # for the state after it


class Prefill:
    """One job's progress through its prompt, up to the last row, which the first decode step takes.

    A chunk always ends where the shared prefix does, so a cached prefix cannot change the result.
    """

    def __init__(
        self, job: Job, sections: Sequence[PromptSection], capacity_for: Callable[[int], int]
    ) -> None:
        self.job = job
        self.config = prefill_config(job.config)
        self.chunks: list[PromptChunk] = []  # that have yet to run
        self.cache: Any = None  # after the chunks that have run

        start = 0
        head_start_id = None
        if job.head_start:
            self.cache, start = job.head_start
            head_start_id = id(self.cache)
        origin = (self.config, job.prompt.shared, head_start_id)

        for section in sections:
            capacity = capacity_for(section.end)
            for chunk_start, chunk_end, size in chunks(start, section.end):
                is_cached = chunk_end == section.end and not job.head_start
                chunk = PromptChunk(
                    start=chunk_start,
                    end=chunk_end,
                    size=size,
                    capacity=capacity,
                    key=(origin, capacity, content_digest(job.prompt.span(0, chunk_end))),
                    prefix_cache=section.prefix_cache if is_cached else None,
                )
                self.chunks.append(chunk)
            start = max(start, section.end)
        if not self.chunks and self.cache is None:
            self.cache = step.empty_cache(self.config, 1, capacity_for(1))

    @property
    def next_chunk(self) -> PromptChunk:
        return self.chunks[0]

    def skip_cached_prefix(self) -> None:
        """Go on from the latest chunk whose state is cached."""
        for index in reversed(range(len(self.chunks))):
            chunk = self.chunks[index]
            if chunk.prefix_cache is not None and chunk.key in chunk.prefix_cache:
                self.cache = chunk.prefix_cache[chunk.key]
                self.chunks = self.chunks[index + 1 :]
                return

    def finish_chunk(self, cache: ModelCache) -> None:
        """Take `cache` as the state after the next chunk."""
        self.cache = cache
        del self.chunks[0]


def advance(runtime: Runtime, prefills: Sequence[Prefill], shapes: Shapes) -> int:
    """Run the first prefill's next chunk, with others' that can share the call.

    Returns the chunk's padded size, or 0 if no chunk was left.
    """
    with runtime.prefixes_lock:
        for prefill in prefills:
            prefill.skip_cached_prefix()
    unfinished = [prefill for prefill in prefills if prefill.chunks and not prefill.job.is_done]
    if not unfinished:
        return 0

    config = unfinished[0].config
    chunk = unfinished[0].next_chunk
    groups = _group_equal_chunks(unfinished, config, chunk)
    slots = shapes.prefill_slots(config, chunk.size, chunk.capacity, len(groups))
    groups = groups[:slots]

    jobs = [prefill.job for group in groups for prefill in group]
    with fail_on_error("prefill", jobs), timed("prefill", jobs):
        leaders = [group[0] for group in groups]
        caches = [leader.cache for leader in leaders]
        spans = [
            (leader.job.prompt, leader.next_chunk.start, leader.next_chunk.end)
            for leader in leaders
        ]
        try:
            caches = run(runtime, config, caches, spans, chunk.size, Size(slots, chunk.capacity))
            jax.block_until_ready(caches)
        except Exception as error:
            if slots == 1 or not is_out_of_memory(error):
                raise
            shapes.narrow_stages(slots)
            return chunk.size  # the chunks stay due
        for group, cache in zip(groups, caches, strict=True):
            _cache_prefix(runtime, group[-1].next_chunk, cache)
            for prefill in group:
                prefill.finish_chunk(cache)
    return chunk.size


def cache_after(runtime: Runtime, job: Job, length: int) -> ModelCache:
    """Return the cache after the first `length` rows of a job's prompt, as generation has it."""
    sections = [PromptSection(job.prompt.shared, runtime.prefixes), PromptSection(length, None)]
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
    spans: Sequence[PromptSpan],
    chunk_size: int,
    size: Size,
) -> list[ModelCache]:
    """Return each cache after its span of rows, from one call. None stands for an empty cache."""
    batch = _copy_into_batch(config, caches, size)
    rows, n_valid = _stack_spans(spans, chunk_size, size.slots)
    batch = programs.prefill(config, runtime.params, batch, rows, n_valid)
    if size.slots == 1:
        return [batch]
    extracted = (step.extract(config, (batch, None), np.int32(slot)) for slot in range(len(caches)))
    return [cache for cache, _ in extracted]


def _group_equal_chunks(
    prefills: Sequence[Prefill], config: DecodeConfig, like: PromptChunk
) -> list[list[Prefill]]:
    """Return the prefills that can share a call with `like`. A group's chunks are all the same."""
    groups: dict[Hashable, list[Prefill]] = defaultdict(list)
    for prefill in prefills:
        chunk = prefill.next_chunk
        if prefill.config == config and chunk.size == like.size and chunk.capacity == like.capacity:
            groups[chunk.key].append(prefill)
    return list(groups.values())


def _cache_prefix(runtime: Runtime, chunk: PromptChunk, cache: ModelCache) -> None:
    if chunk.prefix_cache is not None:
        # A state that is larger than the whole prefix cache is refused.
        with runtime.prefixes_lock, suppress(ValueError):
            chunk.prefix_cache[chunk.key] = cache


def _copy_into_batch(
    config: DecodeConfig, caches: Sequence[ModelCache | None], size: Size
) -> ModelCache:
    """Return a batch that prefill may use up, since `caches` may be cached or a user's."""
    if size.slots == 1 and caches[0]:
        return step.with_capacity(config, caches[0], size.capacity)
    batch = step.empty_cache(config, *size)
    for slot, cache in enumerate(caches):
        if cache:
            batch, _ = programs.insert(config, (batch, None), (cache, None), np.int32(slot))
    return batch


def _stack_spans(
    spans: Sequence[PromptSpan], chunk_size: int, slots: int
) -> tuple[Rows, Int[np.ndarray, " B"] | Int[np.ndarray, "B branches"]]:
    """Return the spans' rows, padded to the shape of the call, and how many of them are valid."""

    def pad_and_stack(*leaves: np.ndarray) -> np.ndarray:
        return np.stack([padded(leaf, chunk_size, axis=1) for leaf in leaves])

    rows = jax.tree.map(pad_and_stack, *(prompt.span(start, end) for prompt, start, end in spans))
    n_valid = np.stack([prompt.n_valid(start, end) for prompt, start, end in spans])
    if (n_valid == n_valid[:, :1]).all():  # the branches are equally long
        n_valid = n_valid[:, 0]
    return jax.tree.map(partial(padded, size=slots), (rows, n_valid))
