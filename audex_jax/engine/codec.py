"""Decoding frames to audio, in blocks of a few fixed sizes and several clips at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from more_itertools import chunked

from audex_jax.audio.frames import Frames, frame_dtype
from audex_jax.audio.resampling import Samples
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.errors import GenerationError
from audex_jax.common.sizes import bucket, padded
from modeling.codecs import Codec, CodecConfig
from modeling.ops.dispatch import current_backend, using
from modeling.sequences import resized
from modeling.weights import Params

# The frames in a block. A stream's lie between the first two, and a whole clip's between the last.
MIN_CHUNK_BLOCK = 8
MIN_BLOCK = 32
MAX_BLOCK = 128
BLOCK_SAMPLES = 2**15  # what a whole clip's block aims for
FIRST_CAPACITY = 512
MIDDLE_WIDTH = 4  # of a call, between one clip and the most that fit
ACTIVATION_BYTES = 150 * 10**6  # for one block of one clip; no released codec takes more


class CodecBlock(NamedTuple):
    """The frames of one clip that one call of the codec takes."""

    frames: Frames  # padded to a block size
    n_valid: np.int32
    is_last: np.bool_


class _LaunchedBlock(NamedTuple):
    """The outputs of one call, of which one clip has `row`."""

    samples: Array
    counts: Array
    row: int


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
        """Decode one whole clip."""
        decoding = Decoding(self)
        decoding.feed(frames, final=True)
        launch([decoding], width=1)
        return decoding.take()

    def clip_bytes(self, capacity: int) -> int:
        """Return the memory that one clip takes in a call."""
        # The call joins its state with the others', and parts them again.
        return 3 * _state_bytes(self.module, capacity) + ACTIVATION_BYTES

    def with_capacity(self, state: PyTree[Array] | None, capacity: int) -> PyTree[Array]:
        """Return `state`, or else an empty one, with room for `capacity` frames."""
        weight = jax.tree.leaves(self.params)[0]
        state = _with_capacity(self.module, state, capacity)
        # Placed as a push leaves it, so that new and running clips share one program.
        return jax.device_put(state, weight.sharding) if weight.committed else state

    def push(self, states: list[Any], blocks: Sequence[CodecBlock]) -> Any:
        """Queue one call for a block of each clip. It uses up `states`."""
        return push_blocks(self.module, self.tf32, self.params, states, *stack_blocks(blocks))


def stack_blocks(blocks: Sequence[CodecBlock]) -> list[np.ndarray]:
    """Return each field of `blocks` as one array, with a row for each clip."""
    return [np.stack(values) for values in zip(*blocks, strict=True)]


def takes_tf32(codec: Codec, platform: str, lm_dtype: str) -> bool:
    """Whether the codec may round to TF32. A model in float32 keeps that throughout."""
    return platform == "gpu" and lm_dtype != "float32" and getattr(codec, "tolerates_tf32", False)


def block_sizes(config: CodecConfig, chunk_frames: tuple[int, int] | None = None) -> list[int]:
    """Return the block sizes for a whole clip, or for a stream with these `chunk_frames`."""
    if chunk_frames is None:
        return [min(bucket(BLOCK_SAMPLES // config.hop, MIN_BLOCK), MAX_BLOCK)]
    first_frames, later_frames = chunk_frames
    sizes = (config.lookahead + first_frames, later_frames)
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
    """Decode a block of each clip. Returns their next states, samples and counts of samples.

    Each clip has a separate state, so that any of them can share a call.
    """
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *states)
    with using(replace(current_backend(), tf32=tf32)):
        joined, samples, counts = codec.apply({"params": params}, joined, *inputs, method="push")

    def state_of(row: int) -> Any:
        return jax.tree.map(lambda leaf: leaf[row : row + 1], joined)

    return [state_of(row) for row in range(len(states))], samples, counts


class Decoding:
    """One clip on its way through a codec: `feed` it, `launch` it, and `take` its audio."""

    def __init__(
        self,
        decoder: CodecRunner,
        blocks: Sequence[int] = (),
        capacity_for: Callable[[int], int] = bucket,
    ) -> None:
        self.decoder = decoder
        self.state: Any = None
        self.frames_fed = 0
        self.has_work = False  # some of what has been fed is not launched
        self._block_sizes = blocks or block_sizes(decoder.config)
        self._capacity_for = capacity_for
        self._capacity = 0
        self._is_final = False
        self._queued: Frames = np.zeros((0, decoder.config.codebooks), frame_dtype(decoder.config))
        self._launched: list[_LaunchedBlock] = []
        self._taken: list[Samples] = []

    def feed(self, frames: Frames, final: bool) -> None:
        """Add the clip's next frames, which are its last if `final`."""
        self._queued = np.concatenate([self._queued, frames.astype(self._queued.dtype)])
        self.frames_fed += len(frames)
        self._is_final = final
        self.has_work = True

    @property
    def last_capacity(self) -> int:
        """The capacity of its state, once all that has been fed is decoded."""
        return self._capacity_for(max(self.frames_fed, FIRST_CAPACITY))

    @property
    def audio(self) -> Samples:
        """All the samples that have been taken."""
        return np.concatenate(self._taken)

    @property
    def audio_bytes(self) -> int:
        """The size of its samples, once all that has been fed is decoded."""
        return self.frames_fed * self.decoder.config.hop * np.dtype(np.float32).itemsize

    def wait(self) -> None:
        """Block until all that has been launched is decoded."""
        jax.block_until_ready(self._launched)

    def take(self) -> Samples:
        """Return the samples that have been decoded since the last call."""
        parts = [np.zeros(0, np.float32)]
        for samples, counts, row in self._launched:
            count = np.asarray(counts)[row]
            parts.append(np.asarray(samples)[row, :count])
        audio = np.concatenate(parts)
        if not np.isfinite(audio).all():
            raise GenerationError("the codec's output is NaN or infinite; check its weights")
        self._launched = []
        self._taken.append(audio)
        return audio.copy()

    def next_block(self) -> tuple[Hashable, CodecBlock]:
        """Take the next block off the queue. Blocks with equal keys can share a call."""
        large_enough = [size for size in self._block_sizes if size >= len(self._queued)]
        size = min(large_enough, default=max(self._block_sizes))
        frames = self._queued[:size]
        self._queued = self._queued[size:]
        self.has_work = len(self._queued) > 0

        frames_needed = max(self.frames_fed - len(self._queued), FIRST_CAPACITY)
        if frames_needed > self._capacity:
            self._capacity = self._capacity_for(frames_needed)
            self.state = self.decoder.with_capacity(self.state, self._capacity)

        key = (id(self.decoder.params), size, self._capacity)
        is_last = np.bool_(self._is_final and not self.has_work)
        return key, CodecBlock(padded(frames, size), np.int32(len(frames)), is_last)

    def record(self, state: Any, samples: Array, counts: Array, row: int) -> None:
        """Keep the outputs of a call in which this clip had `row`."""
        is_finished = self._is_final and not self.has_work
        self.state = None if is_finished else state
        self._launched.append(_LaunchedBlock(samples, counts, row))


def launch(decodings: Iterable[Decoding], width: int) -> None:
    """Queue all that has been fed, without waiting for it.

    `width` clips go through to their end before the next ones start, which bounds their states.
    """
    unfinished = [decoding for decoding in decodings if decoding.has_work]
    by_length = sorted(unfinished, key=lambda decoding: decoding.frames_fed)
    for wave in chunked(by_length, width):
        _launch_wave(wave, width)


def warm_up(decoder: CodecRunner, blocks: Sequence[int], widths: Mapping[int, int]) -> None:
    """Compile for each capacity in `widths`, which gives the most clips in a call at that one."""
    config = decoder.config
    state = None
    for capacity, width in widths.items():
        state = decoder.with_capacity(state, capacity)
        for size, count in product(blocks, _group_sizes(width)):
            frames: Frames = np.zeros((size, config.codebooks), frame_dtype(config))
            block = CodecBlock(frames, n_valid=np.int32(0), is_last=np.False_)
            states = [decoder.with_capacity(None, capacity) for _ in range(count)]
            decoder.push(states, [block] * count)


def _launch_wave(decodings: list[Decoding], width: int) -> None:
    while decodings:
        by_key = defaultdict(list)
        for decoding in decodings:
            key, block = decoding.next_block()
            by_key[key].append((decoding, block))
        for compatible in by_key.values():
            for group in _split_into_groups(compatible, width):
                _launch_call(group)
        decodings = [decoding for decoding in decodings if decoding.has_work]


def _launch_call(group: list[tuple[Decoding, CodecBlock]]) -> None:
    decodings, blocks = zip(*group, strict=True)
    states = [decoding.state for decoding in decodings]
    states, samples, counts = decodings[0].decoder.push(states, blocks)
    for row, decoding in enumerate(decodings):
        decoding.record(states[row], samples, counts, row)


def _group_sizes(width: int) -> list[int]:
    return sorted({width, min(width, MIDDLE_WIDTH), 1}, reverse=True)


def _split_into_groups(items: list[Any], width: int) -> Iterator[list[Any]]:
    """Yield full groups of a few sizes, since padding would cost as much as a clip."""
    for size in _group_sizes(width):
        while len(items) >= size:
            yield items[:size]
            items = items[size:]
