"""A backbone's weights on their devices: it makes jobs and reads their prompts."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import PyTree

from audex_jax.engine.caching import BoundedCache, content_digest
from audex_jax.engine.jobs import Job, Prompt, StopReason
from audex_jax.engine.options import Options
from audex_jax.engine.planning import settings_for
from audex_jax.engine.sizes import bucket, padded
from audex_jax.errors import GenerationError, InputError
from modeling.ops.dispatch import Backend, current_backend
from modeling.quantized import Quantized
from modeling.weights import MATRIX, Params
from sampling import step
from sampling.settings import Plan
from sampling.step import Cursor, Memory, Program, Task

SHORT_CHUNK, LONG_CHUNK = 64, 256
KEPT_PREFIX_BYTES = 2**30
ACCELERATOR_BURST = 4


def chunks(start: int, end: int) -> list[tuple[int, int, int]]:
    """The start, end and padded size of each prefill chunk."""
    spans = [(at, min(at + LONG_CHUNK, end)) for at in range(start, end, LONG_CHUNK)]
    return [(a, b, SHORT_CHUNK if b - a <= SHORT_CHUNK else LONG_CHUNK) for a, b in spans]


def reading_capacity(length: int) -> int:
    return bucket(length, LONG_CHUNK)


def storage_program(program: Program) -> Program:
    """`program` without what only drawing needs, so that more requests share its prefill."""
    return replace(program, plan=Plan(lanes=program.plan.lanes, window=program.plan.window))


def check_numbers(params: Params) -> None:
    for path, leaf in flatten_dict(params, sep="/").items():
        if np.isnan(np.asarray(leaf)).any():
            raise GenerationError(f"{path} holds NaN; check the model's weights")


def dtype_of(params: Params) -> str:
    """The type in which the matrices are multiplied."""
    matrices = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Quantized))
    return "bfloat16" if any(matrix.dtype == "bfloat16" for matrix in matrices) else "float32"


def kv_dtype_on(platform: str, dtype: str) -> str:
    """A CPU would convert a bfloat16 cache to float32 at every step."""
    return "float32" if platform == "cpu" else dtype


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    mesh: Mesh | None = None
    codec_device: Any = None
    backend: Backend = field(default_factory=current_backend)


class Runtime:
    def __init__(self, params: Params, placement: Placement, max_context: int) -> None:
        self.params, self.mesh, self.max_context = params, placement.mesh, max_context
        self.prefixes: BoundedCache[Memory] = BoundedCache(KEPT_PREFIX_BYTES)
        self._leaves: list[jax.Array] = []
        self.backend = placement.backend

    @property
    def dtype(self) -> str:
        return dtype_of(self.params)

    def program(self, task: Task, plan: Plan) -> Program:
        backend, kv_dtype = self.backend, kv_dtype_on(self.backend.platform, self.dtype)
        if kv_dtype != "bfloat16" and backend.fused_attention == "cudnn":
            backend = replace(backend, fused_attention=None)
        burst = 1 if backend.platform == "cpu" else ACCELERATOR_BURST
        return Program(task, plan, kv_dtype, self.mesh, backend, burst)

    def room_after(self, prompt: Prompt) -> int:
        if len(prompt) >= self.max_context:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in "
                f"max_context ({self.max_context})"
            )
        return self.max_context - len(prompt)

    def job(
        self, program: Program, prompt: Prompt, options: Options, piece: int = 0, take: int = 0
    ) -> Job:
        self._notice_changes()
        room, max_steps = self.room_after(prompt), options["max_steps"]
        # All 64 bits of a seed count, and each piece and each take has a stream of its own.
        seed = np.random.SeedSequence(options["seed"], spawn_key=(piece, take)).generate_state(2)
        host: dict[str, Any] = {
            "seed": seed,
            "step": np.int32(0),
            "limit": np.int32(min(max_steps, room)),
            "running": np.True_,
        }
        pending = jax.tree.map(lambda rows: rows[:, -1], prompt.rows)
        cursor = Cursor(pending, settings_for(options), **host)
        at_limit = StopReason.MAX_STEPS if max_steps <= room else StopReason.CONTEXT_LIMIT
        return Job(program, prompt, _as_slot(cursor), at_limit)

    def read_prompt(
        self, program: Program, prompt: Prompt, head_start: tuple[Memory, int] | None = None
    ) -> Memory:
        """The state after all of `prompt` but its last row.

        Reading always pauses after the shared rows, so a kept prefix cannot change the result.
        """
        memory, done = head_start or (self.read_shared(program, prompt), prompt.shared)
        return self._read(storage_program(program), memory, prompt, done, len(prompt) - 1)

    def read_shared(self, program: Program, prompt: Prompt) -> Memory | None:
        if not prompt.shared:
            return None
        self._notice_changes()
        program = storage_program(program)
        key = (program, content_digest(prompt.span(0, prompt.shared)))
        return self.prefixes.get(key, lambda: self._read(program, None, prompt, 0, prompt.shared))

    def _notice_changes(self) -> None:
        """The user may edit the tree in place."""
        leaves = jax.tree.leaves(self.params)
        if list(map(id, leaves)) != list(map(id, self._leaves)):
            # Each step would notice NaN from a matrix, but a router can hide it.
            flat = flatten_dict(self.params, sep="/")
            check_numbers({path: leaf for path, leaf in flat.items() if not path.endswith(MATRIX)})
            self.prefixes.clear()
            self._leaves = leaves

    def _read(
        self, program: Program, earlier: Memory | None, prompt: Prompt, start: int, end: int
    ) -> Memory:
        capacity = reading_capacity(end)
        if earlier is None:
            memory = step.empty_memory(program, 1, capacity)
        else:
            memory = step.with_capacity(program, earlier, 1, capacity)
        for first, last, size in chunks(start, end):
            lanes = jax.tree.map(partial(padded, size=size, axis=1), prompt.span(first, last))
            n_valid = np.array([last - first], np.int32)
            memory = step.prefill(program, self.params, memory, _as_slot(lanes), n_valid)
        return memory


def _as_slot(tree: PyTree) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
