"""The programs that the engine runs for a model, from shapes alone."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from audex_jax.checkpoint.storage import Storage
from audex_jax.engine import decoding
from audex_jax.engine.caching import size_in_bytes
from audex_jax.engine.options import checked, completed
from audex_jax.engine.planning import plan_for
from audex_jax.engine.runtime import SHORT_CHUNK, Placement, Runtime, storage_program
from audex_jax.families.base import Conditions, Family
from modeling.ops.dispatch import Backend, using
from modeling.weights import Params
from sampling import step
from scripts.benchmarks.floors import expert_share, step_bytes
from scripts.gpu import h100, hlo

CAPACITY = 512


@dataclass(frozen=True)
class Inspected:
    text: str
    steps: int
    temporary_bytes: int
    floor_bytes: float
    expert_share: float

    @property
    def launches(self) -> list[hlo.Launch]:
        return hlo.launches(self.text, self.expert_share)

    def costliest(self) -> list[tuple[float, float, str, str]]:
        """The modelled milliseconds and launches in a step, by what runs and what it makes."""
        totals: dict[tuple[str, str], Any] = defaultdict(lambda: np.zeros(2))
        for own in self.launches:
            key = own.op.kernel or own.op.name.partition(".")[0], re.sub("{.*?}", "", own.op.shape)
            totals[key] += np.array([1e3 * own.seconds, 1]) * own.times / self.steps
        rows = [(ms, count, name, shape[:60]) for (name, shape), (ms, count) in totals.items()]
        return sorted(rows, reverse=True)

    def figures(self) -> dict[str, float]:
        """For one step."""
        launches = self.launches

        def total(figure: Any) -> float:
            return sum(own.times * figure(own) for own in launches) / self.steps

        return {
            "launches": total(lambda _: 1),
            "read_bytes": round(total(lambda own: own.read)),
            "written_bytes": round(total(lambda own: own.written)),
            "temporary_bytes": self.temporary_bytes,
            "modelled_ms": round(1e3 * total(lambda own: own.seconds), 3),
            "floor_bytes": round(self.floor_bytes),
        }


class Abstract(NamedTuple):
    """A model and a request, with shapes in place of weights."""

    family: Family[Any]
    runtime: Runtime
    program: step.Program
    cursor: step.Cursor

    @classmethod
    def of(cls, family: Family[Any], params: Params, backend: Backend, **given: Any) -> "Abstract":
        options = family.checked(checked(given))
        options = completed(
            options, family.defaults(options), family.name, family.task.logits_shape
        )
        runtime = Runtime(params, Placement(backend=backend), family.config.max_context)
        program = runtime.program(family.task, plan_for(family.task, options))
        prompt = family.prompt("Any text.", Conditions(options=options, lanes=program.plan.lanes))
        job = Runtime({}, Placement(), runtime.max_context).job(program, prompt, options)
        return cls(family, runtime, program, job.cursor)

    def decode(self, slots: int) -> Inspected:
        program, params = self.program, self.runtime.params
        memory = step.empty_memory.eval_shape(storage_program(program), slots, CAPACITY)
        cursor = jax.tree.map(partial(np.repeat, repeats=slots, axis=0), self.cursor)
        arguments = (params, (memory, cursor), np.int32(0), np.zeros(slots, np.int32))
        compiled = h100.compiled(step.decode_block.on("gpu"), program, arguments=arguments)
        tokens = slots * program.plan.lanes
        floor = step_bytes(self.family, params, tokens) + size_in_bytes(memory)
        return _inspected(compiled, program.burst, floor, expert_share(self.family, tokens))

    def prefill(self, length: int = SHORT_CHUNK) -> Inspected:
        """Of one request, which is how the engine reads them."""
        program, params = storage_program(self.program), self.runtime.params
        memory = step.empty_memory.eval_shape(program, 1, CAPACITY)
        rows = jax.tree.map(lambda a: np.repeat(a[:, :, None], length, axis=2), self.cursor.pending)
        arguments = (params, memory, rows, np.zeros(1, np.int32))
        compiled = h100.compiled(step.prefill.on("gpu"), program, arguments=arguments)
        tokens = length * program.plan.lanes
        floor = step_bytes(self.family, params, tokens, is_prompt=True)
        return _inspected(compiled, 1, floor, expert_share(self.family, tokens))

    def codec(self) -> Inspected:
        """For one block of a clip's frames."""
        config, params = self.family.config.codec, shapes_of(self.family, "codec", Storage())
        codec = decoding.as_decoded_on(
            "gpu", self.family.network("codec").module, self.runtime.dtype
        )
        state = jax.eval_shape(partial(codec.init_state, 1, CAPACITY))
        shape = (1, decoding.block_frames(config), config.codebooks)
        frames = np.zeros(shape, np.int32 if config.codebook_size else np.float32)
        arguments = (params, state, frames, np.zeros(1, np.int32), np.zeros(1, bool))
        with using(Backend("gpu")):
            compiled = h100.compiled(decoding.push_block, codec, arguments=arguments)
        return _inspected(compiled, 1, size_in_bytes(params), 1.0)


def shapes_of(family: Family[Any], network: str, storage: Storage) -> Params:
    return unflatten_dict(family.network(network).forms(storage), sep="/")


def _inspected(compiled: Any, steps: int, floor: float, share: float) -> Inspected:
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Inspected(compiled.as_text(), steps, temporaries, floor, share)
