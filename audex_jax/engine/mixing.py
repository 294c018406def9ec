"""Letting unguided jobs join a batch of guided ones."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from audex_jax.engine.jobs import Job
from sampling.settings import Hooks
from sampling.step import DecodeConfig

# Up to so many sequences, a step takes about as long as reading the weights. So one batch with
# spare branches beats two batches in a row.
MAX_CPU_SEQUENCES = 4
MAX_ACCELERATOR_SEQUENCES = 256
# The optional settings that are known to change nothing at a scale of 1.
NEUTRAL_SETTINGS = {"cfg_start", "cfg_end"}


def max_mixed_jobs(is_on_cpu: bool) -> int:
    """Return the most jobs, of two branches each, for which mixing pays."""
    return (MAX_CPU_SEQUENCES if is_on_cpu else MAX_ACCELERATOR_SEQUENCES) // 2


def can_join(job: Job, guided: DecodeConfig) -> bool:
    """Whether an unguided job would sample the very same rows under the `guided` config.

    At a scale of 1, guidance adds zero times a difference. A hook or another setting, such as a
    rescaling, may add more, and a flow is guided without a second branch.
    """
    spec = job.config.spec
    is_plain = spec.hooks == Hooks() and set(spec.optional_settings) <= NEUTRAL_SETTINGS
    if spec.branches != 1 or not is_plain or job.head_start or not job.config.head.logits_shape:
        return False
    return replace(job.config, spec=replace(spec, branches=2)) == guided


def give_second_branch(jobs: Sequence[Job], guided: DecodeConfig) -> None:
    """Move unguided jobs to the `guided` config.

    The new branch repeats the first, so it chooses no further expert.
    """
    for job in jobs:
        rows = jax.tree.map(lambda leaf: leaf.repeat(2, axis=0), job.prompt.rows)
        pending = jax.tree.map(lambda leaf: leaf.repeat(2, axis=1), job.sampling.pending)
        job.prompt = replace(job.prompt, rows=rows)
        job.sampling = job.sampling.replace(pending=pending)
        job.config = guided
