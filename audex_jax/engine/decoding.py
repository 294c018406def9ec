"""Feeding frames to a codec in blocks of a few fixed sizes."""

from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from audex_jax.audio.clips import Samples
from audex_jax.engine.sizes import bucket, padded
from audex_jax.errors import GenerationError, InputError
from modeling.codecs import Codec, CodecConfig
from modeling.ops.dispatch import current_backend, using
from modeling.sequences import grow
from modeling.weights import Params

Frames = Shaped[np.ndarray, "T K"]  # codes, or float latents

MIN_BLOCK, MAX_BLOCK, BLOCK_SAMPLES, FIRST_CAPACITY = 32, 128, 2**15, 512


@dataclass(frozen=True)
class InTF32:
    """A codec whose products and convolutions run on a GPU's tensor cores."""

    exact: Codec

    def __getattr__(self, name: str) -> Any:
        return getattr(self.exact, name)

    def apply(self, *arguments: Any, **keywords: Any) -> Any:
        with using(replace(current_backend(), tf32=True)):
            return self.exact.apply(*arguments, **keywords)


def as_decoded_on(platform: str, codec: Codec, lm_dtype: str) -> Codec:
    """A model that is asked for float32 keeps it throughout."""
    may_round = getattr(codec, "tolerates_tf32", False) and lm_dtype != "float32"
    return cast(Codec, InTF32(codec)) if platform == "gpu" and may_round else codec


def block_frames(config: CodecConfig, streams: bool = False) -> int:
    return MIN_BLOCK if streams else min(bucket(BLOCK_SAMPLES // config.hop, MIN_BLOCK), MAX_BLOCK)


@jax.jit(static_argnums=(0, 2))
def _with_capacity(codec: Codec, state: PyTree[Array] | None, capacity: int) -> PyTree[Array]:
    empty = codec.init_state(1, capacity)
    return empty if state is None else grow(state, empty)


@jax.jit(static_argnums=0, donate_argnums=2)
def push_block(codec: Codec, params: Params, *inputs: Any) -> Any:
    return codec.apply({"params": params}, *inputs, method="push")


def checked_frames(frames: Any, config: CodecConfig, what: str = "frames") -> Frames:
    """JAX clamps a bad index without a word, so codes are checked here."""
    try:
        array = np.asarray(frames)
    except ValueError:
        raise InputError(f"{what} differ in length") from None
    if array.ndim == 1 and config.codebooks == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != config.codebooks or not len(array):
        raise InputError(
            f"{what} should have shape [T, {config.codebooks}], not {list(array.shape)}"
        )
    if config.codebook_size is None:
        if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
            raise InputError(f"{what} should be finite numbers")
        return array.astype(np.float32)
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= config.codebook_size:
        raise InputError(f"{what} should be whole numbers from 0 to {config.codebook_size - 1}")
    return array.astype(np.int32)


class Decoding:
    """One clip on its way through a codec."""

    def __init__(self, codec: Codec, params: Params, streams: bool = False) -> None:
        self._codec, self._params, self._block = codec, params, block_frames(codec.config, streams)
        self._state: PyTree[Array] | None = None
        self._capacity = 0
        self.frames_taken = 0

    def push(self, frames: Frames, final: bool) -> Samples:
        """The samples that `frames` settle. With `final`, all that remain."""
        frames = frames.astype(np.int32 if self._codec.config.codebook_size else np.float32)
        parts = []
        for start in range(0, max(len(frames), 1), self._block):
            part = frames[start : start + self._block]
            self.frames_taken += len(part)
            if self._state is None or self.frames_taken > self._capacity:
                self._capacity = bucket(self.frames_taken, FIRST_CAPACITY)
                self._state = _with_capacity(self._codec, self._state, self._capacity)
            is_last = np.array([final and start + self._block >= len(frames)])
            inputs = (padded(part, self._block)[None], np.array([len(part)], np.int32), is_last)
            self._state, samples, counts = push_block(
                self._codec, self._params, self._state, *inputs
            )
            parts.append(np.asarray(samples)[0, : np.asarray(counts)[0]])
        audio = np.concatenate(parts)
        if not np.isfinite(audio).all():
            raise GenerationError("the codec's output is NaN or infinite; check its weights")
        return audio
