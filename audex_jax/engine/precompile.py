"""Finding the programs that some requests will need first, from the shapes of the weights alone.

The engine's own scheduler runs inside a trace, so it allocates nothing and chooses what it will
choose for the real weights. Each call that takes weights is recorded, and answered with zeros.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Traced

from audex_jax.audio.frames import frame_dtype
from audex_jax.engine import codec
from audex_jax.engine.codec import CodecBlock, CodecRunner, Decoding
from audex_jax.engine.jobs import Job
from audex_jax.engine.outputs import AudioOutputs
from audex_jax.engine.runtime import Runtime
from audex_jax.engine.scheduler import Scheduler
from audex_jax.engine.shapes import Shapes
from modeling.jit import intercepting
from modeling.sharding import state_shardings
from modeling.weights import Params
from sampling.step import DecodeConfig


def language_programs(
    runtime: Runtime, jobs: Sequence[Job], batch_size: int | None, spare_bytes: int
) -> list[Traced]:
    """Trace the prefills and the decode block of the first batch of each kind of job.

    `runtime.params` are shapes, and `spare_bytes` is what the weights will leave on each device.
    """
    shapes = Shapes(runtime, batch_size, online=False)
    shapes.spare_bytes = spare_bytes
    programs: dict[Any, Traced] = {}

    def record_call(jitted: Any, config: DecodeConfig, params: Params, *inputs: Any) -> Any:
        traced = jitted.trace(config, params, *_as_shapes(config, inputs))
        programs.setdefault(traced.jaxpr, traced)  # JAX gives equal calls the same jaxpr
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), traced.out_info)

    with intercepting(record_call):
        jax.eval_shape(lambda: _launch_first_batches(runtime, shapes, list(jobs)))
    return list(programs.values())


def codec_program(decoder: CodecRunner) -> Traced:
    """Trace the call that decodes one clip. How many will end together cannot be foreseen."""
    config = decoder.config
    settings = {field.name: getattr(decoder, field.name) for field in fields(decoder)}
    decoding = Decoding(_WeightlessDecoder(**settings))
    decoding.feed(np.zeros((1, config.codebooks), frame_dtype(config)), final=True)
    _, block = decoding.next_block()
    return decoding.decoder.push([decoding.state], [block])


class _WeightlessDecoder(CodecRunner):
    """A codec whose `params` are shapes, and whose `push` returns its program without running."""

    def with_capacity(self, state: Any, capacity: int) -> Any:
        sharding = jax.tree.leaves(self.params)[0].sharding
        empty = jax.eval_shape(lambda: self.module.init_state(1, capacity))
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), empty
        )

    def push(self, states: list[Any], blocks: Sequence[CodecBlock]) -> Traced:
        stacked = codec.stack_blocks(blocks)
        return codec.push_blocks.trace(self.module, self.tf32, self.params, states, *stacked)


def _launch_first_batches(runtime: Runtime, shapes: Shapes, jobs: list[Job]) -> None:
    """Launch one batch for each config. Later ones depend on when jobs end."""
    while jobs:
        scheduler = Scheduler(runtime, shapes)
        scheduler.submit(jobs, first=False)
        scheduler.schedule()
        scheduler.launch(AudioOutputs(shapes).steps_until_output)
        for job in jobs:
            if job.error:
                raise job.error
        launched = {job.config for job in scheduler.running}
        jobs = [job for job in jobs if job.config not in launched]


def _as_shapes(config: DecodeConfig, inputs: Any) -> Any:
    """Replace each traced input with a shape that is sharded as the real one will be."""

    def as_shape(leaf: Any, sharding: Any = None) -> Any:
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    if config.mesh is None:
        return jax.tree.map(as_shape, inputs)
    shardings = state_shardings(inputs, config.head.backbone, config.mesh)
    return jax.tree.map(as_shape, inputs, shardings)
