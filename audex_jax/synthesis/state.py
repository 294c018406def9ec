"""A model's state after a prompt, as a value that can be copied, edited, saved and restored."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_whole
from audex_jax.engine.jobs import Job, Prompt
from audex_jax.engine.prefill import cache_after
from audex_jax.engine.runtime import Runtime, prefill_capacity, prefill_config
from modeling.backbone import BackboneState
from sampling.settings import SamplerSpec
from sampling.step import DecodeConfig, Head, ModelCache, empty_cache

FORMAT = 1
# From each field of a `State` to its key in the file's header.
HEADER = {
    "length": "length",
    "capacity": "capacity",
    "window": "window",
    "rows_digest": "rows_digest",
    "model_fingerprint": "model_fingerprint",
    "branches": "lanes",
}


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """The state after the first `length` rows of a prompt. Speaking from it never changes it."""

    cache: ModelCache
    length: int
    capacity: int
    branches: int
    window: int
    rows_digest: str
    model_fingerprint: str

    @property
    def backbone(self) -> BackboneState:
        """Each layer's KV cache or recurrent state, with a row for each CFG branch."""
        return self.cache.backbone

    def replace(self, backbone: BackboneState) -> Self:
        """Return the state with an edited `backbone`."""
        return replace(self, cache=self.cache.replace(backbone=backbone))

    def copy(self) -> Self:
        """Return the same state in new arrays."""
        return replace(self, cache=jax.tree.map(jnp.copy, self.cache))

    def save(self, path: StrPath) -> Path:
        """Write a safetensors file at `path`, which `TTS.load_state` reads."""
        arrays = jax.device_get(jax.tree.leaves(self.cache))
        leaves = {str(index): array for index, array in enumerate(arrays)}
        header = {"format": FORMAT} | {key: getattr(self, name) for name, key in HEADER.items()}
        return write_whole(path, safetensors.numpy.save(leaves, {"audex_jax": json.dumps(header)}))

    def validate(self, config: DecodeConfig) -> None:
        """Raise unless the state has the branches and the window that `config` needs."""
        if (self.branches, self.window) != (config.spec.branches, config.spec.window):
            raise InputError("the state was made with other guidance or repetition options")

    def head_start(self, config: DecodeConfig, prompt: Prompt) -> tuple[ModelCache, int]:
        """Return the cache and how many rows of `prompt` it holds, or raise if it is another's."""
        self.validate(config)
        is_prefix = content_digest(prompt.span(0, self.length)) == self.rows_digest
        if self.length >= len(prompt) or not is_prefix:
            raise InputError("the state was made for another text or voice")
        return self.cache, self.length

    def __repr__(self) -> str:
        return f"State({self.length} rows, {self.branches} branches)"


def state_after(runtime: Runtime, job: Job, length: int, fingerprint: str) -> State:
    """Prefill the first `length` rows of a job's prompt, and return the state."""
    return State(
        cache=cache_after(runtime, job, length),
        length=length,
        capacity=prefill_capacity(length),
        branches=job.config.spec.branches,
        window=job.config.spec.window,
        rows_digest=content_digest(job.prompt.span(0, length)),
        model_fingerprint=fingerprint,
    )


def load_state(path: StrPath, head: Head, runtime: Runtime, fingerprints: list[str]) -> State:
    """Read a saved state, which must have been made under one of `fingerprints`."""
    try:
        with safe_open(Path(path).expanduser(), framework="numpy") as file:
            header = json.loads((file.metadata() or {}).get("audex_jax", "null"))
            check_format(header, FORMAT, path, "a saved state")
            leaves = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
        if header["model_fingerprint"] not in fingerprints:
            raise InputError(f"{path} was saved from a model with other weights or another config")
        fields = {name: header[key] for name, key in HEADER.items()}
        fields["model_fingerprint"] = fingerprints[0]
        spec = SamplerSpec(branches=fields["branches"], window=fields["window"])
        config = runtime.decode_config(head, spec)
        empty = empty_cache.eval_shape(prefill_config(config), 1, header["capacity"])
        cache = jax.tree.map(
            lambda like, leaf: jnp.asarray(leaf.reshape(like.shape).astype(like.dtype)),
            empty,
            jax.tree.unflatten(jax.tree.structure(empty), leaves),
        )
        return State(cache, **fields)
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path} as a saved state: {error}") from None
