"""Compiling, ahead of the first request, for every shape that an online engine can take."""

import logging
from dataclasses import replace
from itertools import permutations, product

import jax
from more_itertools import unique_everseen

from audex_jax.backend.memory import is_out_of_memory
from audex_jax.engine import codec, prefill
from audex_jax.engine.batch import RunningBatch
from audex_jax.engine.jobs import Job
from audex_jax.engine.resizing import Size, leaf_forms, resize_leaf
from audex_jax.engine.runtime import LONG_CHUNK, SHORT_CHUNK, Runtime, prefill_config
from audex_jax.engine.shapes import Shapes
from sampling import step
from sampling.step import DecodeConfig

log = logging.getLogger(__name__)


def warm_up(runtime: Runtime, shapes: Shapes, job: Job) -> None:
    """Compile for jobs with this one's config and step limit, and a prompt that is as long."""
    quoted_length = job.earlier_pieces * (len(job.prompt) + job.limit)
    longest_prompt = min(len(job.prompt) + quoted_length, runtime.max_context)
    longest_sequence = min(longest_prompt + job.limit, runtime.max_context)
    capacities = shapes.capacities(longest_sequence + job.config.burst - 1)
    sizes = _batch_sizes(shapes, job, capacities)
    try:
        if output := job.output:
            frames = max(job.limit * output.frames_per_step, codec.FIRST_CAPACITY)
            widths = {n: shapes.codec_width(output.decoder, n) for n in shapes.capacities(frames)}
            codec.warm_up(output.decoder, output.block_sizes, widths)
        _warm_up_prefill(runtime, shapes, job, shapes.capacities(longest_prompt))
        for size in sizes:
            _warm_up_batch(RunningBatch(runtime, job, size.slots), job, size, capacities)
        _warm_up_resizing(prefill_config(job.config), sizes)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        log.warning("A full batch of the longest requests does not fit; lower the batch size")


def _batch_sizes(shapes: Shapes, job: Job, capacities: list[int]) -> list[Size]:
    """Return every size that a batch can take.

    A batch keeps its slots when its capacity changes, so each count is met wherever it fits.
    """
    widest = shapes.max_slots([job])
    budget = shapes.slots_budget
    most_at = {
        capacity: min(widest, shapes.fitting_slots(job.config, capacity, budget))
        for capacity in capacities
    }
    counts = {shapes.slots(jobs, most) for most in most_at.values() for jobs in range(1, most + 1)}
    return [
        Size(slots, capacity)
        for capacity, most in most_at.items()
        for slots in sorted(counts)
        if slots <= shapes.slots(most, most)
    ]


def _warm_up_prefill(runtime: Runtime, shapes: Shapes, job: Job, capacities: list[int]) -> None:
    config = prefill_config(job.config)
    first_row = (job.prompt, 0, 1)
    for capacity, is_alone in product(capacities, (True, False)):
        slots = 1 if is_alone else shapes.prefill_width(config, LONG_CHUNK, capacity)
        size = Size(slots, capacity)
        spans = [first_row] * slots
        prefill.run(runtime, config, [None] * slots, spans, LONG_CHUNK, size)
        for earlier in (shorter for shorter in capacities if shorter <= capacity):
            caches = [step.empty_cache(config, 1, earlier)] * slots
            prefill.run(runtime, config, caches, spans, SHORT_CHUNK, size)


def _warm_up_batch(batch: RunningBatch, job: Job, size: Size, capacities: list[int]) -> None:
    batch.resize(size)
    for capacity in capacities:  # a job comes from prefill, or from another slot
        copy = replace(job)
        batch.insert(copy, step.empty_cache(prefill_config(job.config), 1, capacity))
        batch.take_out(copy)
    batch.launch(0)
    batch.collect()


def _warm_up_resizing(config: DecodeConfig, sizes: list[Size]) -> None:
    """Compile every change of either the slots or the capacity, with one leaf of each shape."""
    for old, new in permutations(sizes, 2):
        if old.slots == new.slots or old.capacity == new.capacity:
            leaves = jax.tree.leaves(step.empty_cache(config, *old))
            pairs = zip(leaves, leaf_forms(config, new), strict=True)
            for leaf, form in unique_everseen(pairs, lambda pair: (pair[0].aval, pair[1])):
                if leaf.shape != form[0]:
                    resize_leaf(leaf, *form).block_until_ready()
