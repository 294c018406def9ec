"""The programs that the engine runs for a model, from shapes alone."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from audex_jax.audio.frames import Frames, frame_dtype
from audex_jax.backend.placement import Placement
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.sizes import data_shards
from audex_jax.engine import programs
from audex_jax.engine.codec import CodecRunner, block_sizes, push_blocks, takes_tf32
from audex_jax.engine.jobs import Job
from audex_jax.engine.runtime import SHORT_CHUNK, Runtime, prefill_config
from audex_jax.engine.specs import spec_for
from audex_jax.families.base import Family
from audex_jax.families.inputs import Conditions
from audex_jax.synthesis.arguments import resolve_arguments
from modeling.ops.dispatch import Backend, using
from modeling.sharding import state_shardings, with_shardings
from modeling.weights import Params
from sampling import step
from scripts.benchmarks.floors import expert_share, step_bytes
from scripts.gpu import h100
from scripts.gpu.inspection import InspectedProgram, inspect_program

CAPACITY = 512
SENTENCE = "Please leave the keys on the kitchen table."


class AbstractModel(NamedTuple):
    """A model and a request, with shapes in place of weights."""

    family: Family[Any]
    runtime: Runtime
    job: Job

    @classmethod
    def of(
        cls,
        family: Family[Any],
        params: Params,
        backend: Backend,
        mesh: Mesh | None = None,
        **overrides: Any,
    ) -> "AbstractModel":
        """A model with a request for one sentence, whose options are defaults and `overrides`."""
        options = resolve_arguments(family, overrides)
        runtime = Runtime(params, Placement(mesh, backend=backend), family.config.max_context)
        config = runtime.decode_config(family.head, spec_for(family.head, options))
        prompt = family.prompt(SENTENCE, Conditions(options=options, branches=config.spec.branches))
        job = Runtime({}, Placement(), runtime.max_context).job(config, prompt, options)
        return cls(family, runtime, job)

    @property
    def config(self) -> step.DecodeConfig:
        return self.job.config

    @property
    def sampling(self) -> step.SamplingState:
        return self.job.sampling

    @property
    def decoder(self) -> CodecRunner:
        codec = self.family.network("codec").module
        params = param_shapes(self.family, "codec", WeightForm())
        return CodecRunner(codec, params, takes_tf32(codec, "gpu", self.runtime.dtype), "gpu")

    @property
    def cache_leaves(self) -> int:
        """How many arrays a slot's state has."""
        return len(jax.tree.leaves(self._cache(1, CAPACITY)))

    def decode(self, slots: int, capacity: int = CAPACITY) -> InspectedProgram:
        """The program for a block of decode steps."""
        config = self.config
        params = self.runtime.params
        cache = self._cache(slots, capacity)
        sampling = jax.tree.map(partial(np.repeat, repeats=slots, axis=0), self.sampling)
        arguments = (params, (cache, sampling), np.int32(0), np.zeros(slots, np.int32))
        compiled = h100.compiled(
            programs.decode_block.on("gpu"), config, arguments=arguments, mesh=config.mesh
        )
        tokens = math.ceil(slots * config.spec.branches / data_shards(config.mesh))  # on each card
        weight_bytes = step_bytes(
            self.family, shard_shapes(params), tokens, codes_only=config.spec.codes_only
        )
        return inspect_program(
            compiled,
            steps=config.burst,
            floor_bytes=weight_bytes + size_in_bytes(shard_shapes(cache)),
            expert_share=expert_share(self.family, tokens),
        )

    def prefill(self, slots: int = 1, capacity: int = CAPACITY) -> InspectedProgram:
        """The program that prefills one short chunk of each slot's prompt."""
        config = prefill_config(self.config)
        params = self.runtime.params
        cache = self._cache(slots, capacity)
        rows = jax.tree.map(
            lambda leaf: leaf[:, :, None].repeat(slots, axis=0).repeat(SHORT_CHUNK, axis=2),
            self.sampling.pending,
        )
        arguments = (params, cache, rows, np.zeros(slots, np.int32))
        compiled = h100.compiled(
            programs.prefill.on("gpu"), config, arguments=arguments, mesh=config.mesh
        )
        tokens = slots * SHORT_CHUNK * config.spec.branches
        return inspect_program(
            compiled,
            floor_bytes=step_bytes(self.family, shard_shapes(params), tokens, is_prompt=True),
            expert_share=expert_share(self.family, tokens),
        )

    def _cache(self, slots: int, capacity: int) -> step.ModelCache:
        config = prefill_config(self.config)
        cache = step.empty_cache.eval_shape(replace(config, mesh=None), slots, capacity)
        if not config.mesh:
            return cache
        return with_shardings(cache, state_shardings(cache, config.head.backbone, config.mesh))

    def codec(self, clips: int = 1) -> InspectedProgram:
        """The program that decodes one block of each clip's frames."""
        decoder = self.decoder
        config = self.family.config.codec
        state = jax.eval_shape(partial(decoder.module.init_state, 1, CAPACITY))
        shape = (clips, *block_sizes(config), config.codebooks)
        frames: Frames = np.zeros(shape, frame_dtype(config))
        counts = np.zeros(clips, np.int32)
        is_last = np.zeros(clips, bool)
        arguments = (decoder.params, [state] * clips, frames, counts, is_last)
        with using(Backend("gpu")):
            compiled = h100.compiled(push_blocks, decoder.module, decoder.tf32, arguments=arguments)
        return inspect_program(compiled, floor_bytes=size_in_bytes(decoder.params))


def param_shapes(family: Family[Any], network_name: str, weight_form: WeightForm) -> Params:
    """The shapes of the weights of one of a family's networks, if loaded in `weight_form`."""
    network = family.network(network_name)
    shapes = unflatten_dict(network.forms(weight_form), sep="/")
    if not weight_form.mesh:
        return shapes
    return with_shardings(shapes, network.shardings(shapes, weight_form))


def shard_shapes(tree: Any) -> Any:
    """The shapes of one card's shards."""

    def shard(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    return jax.tree.map(shard, tree)
