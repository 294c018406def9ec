"""A model's state after a prompt, as a value that can be copied, edited, saved and restored."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from audex_jax.engine.caching import content_digest
from audex_jax.engine.jobs import Job, Prompt
from audex_jax.engine.runtime import Runtime, reading_capacity, storage_program
from audex_jax.errors import InputError
from audex_jax.files import StrPath, check_format, write_whole
from audex_jax.fingerprints import Fingerprints
from modeling.backbone import BackboneState
from sampling.settings import Plan
from sampling.step import Memory, Program, Task, empty_memory

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """The state after the first `length` rows of a prompt. Speaking from it never changes it."""

    memory: Memory
    length: int
    capacity: int
    lanes: int
    window: int
    rows_digest: str
    model_fingerprint: str

    @property
    def backbone(self) -> BackboneState:
        return self.memory.backbone

    def replace(self, backbone: BackboneState) -> Self:
        return replace(self, memory=self.memory.replace(backbone=backbone))

    def copy(self) -> Self:
        return replace(self, memory=jax.tree.map(jnp.copy, self.memory))

    def save(self, path: StrPath) -> Path:
        arrays = jax.device_get(jax.tree.leaves(self.memory))
        leaves = {str(index): array for index, array in enumerate(arrays)}
        header = {"format": FORMAT} | {k: v for k, v in vars(self).items() if k != "memory"}
        return write_whole(path, safetensors.numpy.save(leaves, {"audex_jax": json.dumps(header)}))

    def head_start(self, program: Program, prompt: Prompt) -> tuple[Memory, int]:
        if (self.lanes, self.window) != (program.plan.lanes, program.plan.window):
            raise InputError("the state was made with other guidance or repetition options")
        is_prefix = content_digest(prompt.span(0, self.length)) == self.rows_digest
        if self.length >= len(prompt) or not is_prefix:
            raise InputError("the state was made for another text or voice")
        return self.memory, self.length

    def __repr__(self) -> str:
        return f"State({self.length} rows, {self.lanes} lanes)"


def state_after(runtime: Runtime, job: Job, fingerprint: str, *, only_shared: bool) -> State:
    program, prompt = job.program, job.prompt
    if only_shared:
        memory, length = runtime.read_shared(program, prompt), prompt.shared
    else:
        memory, length = runtime.read_prompt(program, prompt), len(prompt) - 1
    if memory is None:
        raise InputError("without a voice these prompts share nothing; give a text")
    capacity, digest = reading_capacity(length), content_digest(prompt.span(0, length))
    plan = program.plan
    return State(memory, length, capacity, plan.lanes, plan.window, digest, fingerprint)


def load_state(path: StrPath, task: Task, runtime: Runtime, fingerprints: Fingerprints) -> State:
    try:
        with safe_open(Path(path).expanduser(), framework="numpy") as file:
            header = json.loads((file.metadata() or {}).get("audex_jax", "null"))
            check_format(header, FORMAT, path, "a saved state")
            leaves = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
        if header["model_fingerprint"] not in fingerprints:
            raise InputError(f"{path} was saved from a model with other weights or another config")
        header["model_fingerprint"] = fingerprints.current
        program = runtime.program(task, Plan(lanes=header["lanes"], window=header["window"]))
        empty = empty_memory.eval_shape(storage_program(program), 1, header["capacity"])
        memory = jax.tree.map(
            lambda like, leaf: jnp.asarray(leaf.reshape(like.shape).astype(like.dtype)),
            empty,
            jax.tree.unflatten(jax.tree.structure(empty), leaves),
        )
        return State(memory, **{key: value for key, value in header.items() if key != "format"})
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path} as a saved state: {error}") from None
