"""Decoding frames to audio, in blocks of a few fixed sizes and several clips at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from more_itertools import chunked

from audex_jax.audio.clips import Samples
from audex_jax.audio.frames import Frames, frame_dtype
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.errors import GenerationError
from audex_jax.common.sizes import bucket, padded
from modeling.codecs import Codec, CodecConfig
from modeling.ops.dispatch import current_backend, using
from modeling.sequences import resized
from modeling.weights import Params

MIN_CHUNK_BLOCK, MIN_BLOCK, MAX_BLOCK, BLOCK_SAMPLES = 8, 32, 128, 2**15
FIRST_CAPACITY, MIDDLE_WIDTH = 512, 4
ACTIVATION_BYTES = 150 * 10**6  # for one block of one clip; no released codec takes more

Inputs = tuple[Frames, np.int32, np.bool_]  # a padded block, its length, and whether it is the last


@dataclass(frozen=True, eq=False)
class CodecRunner:
    """A codec with its weights."""

    module: Codec
    params: Params
    tf32: bool = False  # its products and convolutions run on a GPU's tensor cores
    platform: str = "cpu"

    @property
    def config(self) -> CodecConfig:
        return self.module.config

    def decode(self, frames: Frames) -> Samples:
        decoding = Decoding(self)
        decoding.feed(frames, final=True)
        launch([decoding], width=1)
        return decoding.take()

    def clip_bytes(self, capacity: int) -> int:
        """What one clip takes in a call, which joins its state with others and parts them again."""
        return 3 * _state_bytes(self.module, capacity) + ACTIVATION_BYTES

    def with_capacity(self, state: PyTree[Array] | None, capacity: int) -> PyTree[Array]:
        """Placed as a push leaves it, so that new and running clips share one program."""
        weight = jax.tree.leaves(self.params)[0]
        state = _with_capacity(self.module, state, capacity)
        return jax.device_put(state, weight.sharding) if weight.committed else state

    def push(self, states: list[Any], inputs: Sequence[Inputs]) -> Any:
        stacked = map(np.stack, zip(*inputs, strict=True))
        return push_blocks(self.module, self.tf32, self.params, states, *stacked)


def takes_tf32(codec: Codec, platform: str, lm_dtype: str) -> bool:
    """A model that is asked for float32 keeps it throughout."""
    return platform == "gpu" and lm_dtype != "float32" and getattr(codec, "tolerates_tf32", False)


def block_sizes(config: CodecConfig, chunk_frames: tuple[int, int] | None = None) -> list[int]:
    """For a whole clip, or for a stream whose first and later chunks have so many frames."""
    if chunk_frames is None:
        return [min(bucket(BLOCK_SAMPLES // config.hop, MIN_BLOCK), MAX_BLOCK)]
    sizes = (config.lookahead + chunk_frames[0], chunk_frames[1])
    return sorted({min(bucket(size, MIN_CHUNK_BLOCK), MIN_BLOCK) for size in sizes})


@lru_cache(64)
def _state_bytes(codec: Codec, capacity: int) -> int:
    return size_in_bytes(_with_capacity.eval_shape(codec, None, capacity))


@jax.jit(static_argnums=(0, 2))
def _with_capacity(codec: Codec, state: PyTree[Array] | None, capacity: int) -> PyTree[Array]:
    empty = codec.init_state(1, capacity)
    return empty if state is None else resized(state, empty)


@jax.jit(static_argnums=(0, 1), donate_argnums=3)
def push_blocks(codec: Codec, tf32: bool, params: Params, states: list[Any], *inputs: Any) -> Any:
    """Each clip has a state of its own, so that any of them can share a call."""
    joined = jax.tree.map(lambda *own: jnp.concatenate(own), *states)
    with using(replace(current_backend(), tf32=tf32)):
        joined, samples, counts = codec.apply({"params": params}, joined, *inputs, method="push")
    rows = [slice(row, row + 1) for row in range(len(states))]
    return [jax.tree.map(lambda a, own=own: a[own], joined) for own in rows], samples, counts


class Decoding:
    """One clip on its way through a codec: `feed` it, `launch` it, and `take` its audio."""

    def __init__(
        self,
        decoder: CodecRunner,
        blocks: Sequence[int] = (),
        capacity_for: Callable[[int], int] = bucket,
    ) -> None:
        self.decoder, self._blocks = decoder, blocks or block_sizes(decoder.config)
        self._capacity_for = capacity_for
        self._frames: Frames = np.zeros((0, decoder.config.codebooks), frame_dtype(decoder.config))
        self._launched: list[tuple[Array, Array, int]] = []
        self._taken: list[Samples] = []
        self._capacity, self._is_final, self.state = 0, False, None
        self.frames_fed, self.has_work = 0, False

    def feed(self, frames: Frames, final: bool) -> None:
        self._frames = np.concatenate([self._frames, frames.astype(self._frames.dtype)])
        self.frames_fed += len(frames)
        self._is_final, self.has_work = final, True

    @property
    def last_capacity(self) -> int:
        """Of its state, once all that has been fed is decoded."""
        return self._capacity_for(max(self.frames_fed, FIRST_CAPACITY))

    @property
    def audio(self) -> Samples:
        """All that has been taken."""
        return np.concatenate(self._taken)

    def footprint(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.frames_fed * self.decoder.config.hop,), np.float32)

    def wait(self) -> None:
        jax.block_until_ready(self._launched)

    def take(self) -> Samples:
        """The samples that have been settled since the last call."""
        parts = (np.asarray(x)[row, : np.asarray(counts)[row]] for x, counts, row in self._launched)
        audio = np.concatenate([np.zeros(0, np.float32), *parts])
        if not np.isfinite(audio).all():
            raise GenerationError("the codec's output is NaN or infinite; check its weights")
        self._launched, self._taken = [], [*self._taken, audio]
        return audio.copy()

    def next_block(self) -> tuple[Any, Inputs]:
        """What a call must have in common to take this block, and the block's inputs."""
        size = next((own for own in self._blocks if own >= len(self._frames)), self._blocks[-1])
        part, self._frames = self._frames[:size], self._frames[size:]
        self.has_work = len(self._frames) > 0
        if (needed := max(self.frames_fed - len(self._frames), FIRST_CAPACITY)) > self._capacity:
            self._capacity = self._capacity_for(needed)
            self.state = self.decoder.with_capacity(self.state, self._capacity)
        is_last = np.bool_(self._is_final and not self.has_work)
        key = (id(self.decoder.params), size, self._capacity)
        return key, (padded(part, size), np.int32(len(part)), is_last)

    def record(self, state: Any, samples: Array, counts: Array, row: int) -> None:
        self.state = None if self._is_final and not self.has_work else state
        self._launched.append((samples, counts, row))


def launch(decodings: Iterable[Decoding], width: int) -> None:
    """Queue all that has been fed, without waiting for it.

    `width` clips go through to their end before the next ones start, which bounds their states.
    """
    unfinished = [decoding for decoding in decodings if decoding.has_work]
    by_length = sorted(unfinished, key=lambda decoding: decoding.frames_fed)
    for wave in chunked(by_length, width):
        _launch_wave(wave, width)


def _launch_wave(decodings: list[Decoding], width: int) -> None:
    while decodings := [own for own in decodings if own.has_work]:
        alike = defaultdict(list)
        for decoding in decodings:
            key, inputs = decoding.next_block()
            alike[key].append((decoding, inputs))
        for group in (own for blocks in alike.values() for own in _groups(blocks, width)):
            members, inputs = zip(*group, strict=True)
            states, samples, counts = members[0].decoder.push([m.state for m in members], inputs)
            for row, decoding in enumerate(members):
                decoding.record(states[row], samples, counts, row)


def warm_up(decoder: CodecRunner, blocks: Sequence[int], widths: Mapping[int, int]) -> None:
    """Compile for each capacity in `widths`, which gives the most clips in a call at that one."""
    config, state = decoder.config, None
    for capacity, width in widths.items():
        state = decoder.with_capacity(state, capacity)
        for size, count in product(blocks, _group_sizes(width)):
            block: Inputs = (
                np.zeros((size, config.codebooks), frame_dtype(config)),
                np.int32(0),
                np.False_,
            )
            decoder.push(
                [decoder.with_capacity(None, capacity) for _ in range(count)], [block] * count
            )


def _group_sizes(width: int) -> list[int]:
    return sorted({width, min(width, MIDDLE_WIDTH), 1}, reverse=True)


def _groups(items: list[Any], width: int) -> Iterator[list[Any]]:
    """Full groups of a few sizes, since padding would cost as much as a clip."""
    for size in _group_sizes(width):
        while len(items) >= size:
            yield items[:size]
            items = items[size:]
