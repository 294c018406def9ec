"""A language model's weights on their devices, and the jobs that run on them."""

import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from cachetools import LRUCache
from flax.traverse_util import flatten_dict
from jaxtyping import PyTree

from audex_jax.backend.placement import Placement, kv_dtype_on
from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.errors import GenerationError, InputError
from audex_jax.common.sizes import bucket
from audex_jax.engine.jobs import Job, Prompt, StopReason
from audex_jax.options.speech import SpeechOptions
from modeling.weights import MATRIX, Params, dtype_of
from sampling.settings import SamplerSpec
from sampling.step import DecodeConfig, Head, ModelCache, SamplingState

SHORT_CHUNK = 64
LONG_CHUNK = 256
KEPT_PREFIX_BYTES = 2**30
ACCELERATOR_BURST = 4


def chunks(start: int, end: int) -> list[tuple[int, int, int]]:
    """Return the start, end and padded size of each prefill chunk."""
    spans = []
    for chunk_start in range(start, end, LONG_CHUNK):
        length = min(LONG_CHUNK, end - chunk_start)
        padded_size = SHORT_CHUNK if length <= SHORT_CHUNK else LONG_CHUNK
        spans.append((chunk_start, chunk_start + length, padded_size))
    return spans


def prefill_capacity(length: int) -> int:
    return bucket(length, LONG_CHUNK)


def prefill_config(config: DecodeConfig) -> DecodeConfig:
    """Return `config` without what only sampling needs, so that more requests share its prefill."""
    return replace(
        config, spec=SamplerSpec(branches=config.spec.branches, window=config.spec.window)
    )


def check_numbers(params: Params) -> None:
    """Raise a `GenerationError` if any of `params` holds NaN."""
    for path, leaf in flatten_dict(params, sep="/").items():
        if not isinstance(leaf, jax.ShapeDtypeStruct) and np.isnan(on_host(leaf)).any():
            raise GenerationError(f"{path} holds NaN; check the model's weights")


class Runtime:
    """A language model's weights, their placement, and the prefix cache that belongs to them."""

    def __init__(self, params: Params, placement: Placement, max_context: int) -> None:
        self.params = params
        self.mesh = placement.mesh
        self.max_context = max_context
        self.prefixes: LRUCache[Hashable, ModelCache] = LRUCache(
            KEPT_PREFIX_BYTES, getsizeof=size_in_bytes
        )
        self.prefixes_lock = threading.Lock()  # engines in several threads may share them
        self._leaves: list[jax.Array] = []
        self.backend = placement.backend

    @property
    def dtype(self) -> str:
        return dtype_of(self.params)

    def clear_prefixes(self) -> None:
        """Empty the prefix cache."""
        with self.prefixes_lock:
            self.prefixes.clear()

    def decode_config(self, head: Head, spec: SamplerSpec) -> DecodeConfig:
        backend = self.backend
        kv_dtype = kv_dtype_on(backend.platform, self.dtype)
        if kv_dtype != "bfloat16" and backend.fused_attention == "cudnn":
            backend = replace(backend, fused_attention=None)
        burst = 1 if backend.platform == "cpu" else ACCELERATOR_BURST
        return DecodeConfig(head, spec, kv_dtype, self.mesh, backend, burst)

    def room_after(self, prompt: Prompt) -> int:
        """Return how many steps fit after `prompt`, or raise if none does."""
        if len(prompt) >= self.max_context:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in "
                f"max_context ({self.max_context})"
            )
        return self.max_context - len(prompt)

    def job(
        self,
        config: DecodeConfig,
        prompt: Prompt,
        options: SpeechOptions,
        piece: int = 0,
        take: int = 0,
    ) -> Job:
        """Return the job for one take of one piece of a request."""
        self.notice_changes()
        room = self.room_after(prompt)
        # All 64 bits of a seed count, and each piece and each take has a stream of its own.
        seed = np.random.SeedSequence(options.seed, spawn_key=(piece, take)).generate_state(2)
        host: dict[str, Any] = {
            "seed": seed,
            "step": np.int32(0),
            "limit": np.int32(min(options.max_steps, room)),
            "running": np.True_,
        }
        pending = jax.tree.map(lambda rows: rows[:, -1], prompt.rows)
        sampling = SamplingState(pending, options.sampling, **host)
        at_limit = StopReason.MAX_STEPS if options.max_steps <= room else StopReason.CONTEXT_LIMIT
        return Job(config, prompt, _as_slot(sampling), at_limit)

    def notice_changes(self) -> None:
        """Check the weights again if they differ, as the user may edit the tree in place."""
        leaves = jax.tree.leaves(self.params)
        if list(map(id, leaves)) != list(map(id, self._leaves)):
            # Each step would notice NaN from a matrix, but a router can hide it.
            flat = flatten_dict(self.params, sep="/")
            check_numbers({path: leaf for path, leaf in flat.items() if not path.endswith(MATRIX)})
            self.clear_prefixes()
            self._leaves = leaves


def _as_slot(tree: PyTree) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
