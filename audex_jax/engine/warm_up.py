"""Compiling, ahead of the first request, for every shape that an online engine can take."""

import logging
from dataclasses import replace
from itertools import product

import jax

from audex_jax.engine import codec, prefill
from audex_jax.engine.batch import Batch
from audex_jax.engine.jobs import Job
from audex_jax.engine.runtime import LONG_CHUNK, SHORT_CHUNK, Runtime, prefill_config
from audex_jax.engine.shapes import Shapes
from sampling import step

log = logging.getLogger(__name__)


def warm_up(runtime: Runtime, shapes: Shapes, job: Job) -> None:
    """For jobs with this one's config and step limit, and a prompt that may be as long."""
    quoted = job.earlier_pieces * (len(job.prompt) + job.limit)
    longest = min(len(job.prompt) + quoted, runtime.max_context)
    prompts, most = shapes.capacities(longest), shapes.most_slots([job])
    lengths = shapes.capacities(
        min(longest + job.limit, runtime.max_context) + job.config.burst - 1
    )
    sizes = sorted({shapes.slots(count, most) for count in range(1, most + 1)})
    try:
        if output := job.output:
            frames = shapes.capacities(
                max(job.limit * output.frames_per_step, codec.FIRST_CAPACITY)
            )
            codec.warm_up(output.decoder, output.block_sizes, frames)
        _warm_up_prefill(runtime, job, prompts)
        for capacity, slots in product(lengths, sizes):
            _warm_up_batch(Batch(runtime, job, most), job, slots, capacity, lengths)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning("A full batch of the longest requests does not fit; lower the batch size")


def _warm_up_prefill(runtime: Runtime, job: Job, capacities: list[int]) -> None:
    config, row = prefill_config(job.config), (job.prompt, 0, 1)
    for capacity, count in product(capacities, (1, prefill.PREFILL_BATCH)):
        prefill.run(runtime, config, [None] * count, [row] * count, LONG_CHUNK, capacity)
        for earlier in (own for own in capacities if own <= capacity):
            caches = [step.empty_cache(config, 1, earlier)] * count
            prefill.run(runtime, config, caches, [row] * count, SHORT_CHUNK, capacity)


def _warm_up_batch(batch: Batch, job: Job, slots: int, capacity: int, others: list[int]) -> None:
    batch.resize(slots, capacity)
    for other in others:  # a job comes from prefill, or from a batch of any other capacity
        batch.insert(own := replace(job), step.empty_cache(prefill_config(job.config), 1, other))
        batch.take_out(own)
    batch.launch(0)
    batch.collect()
