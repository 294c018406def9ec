"""A codec's frames, as the host holds them."""

from typing import Any

import numpy as np
from jaxtyping import Shaped

from audex_jax.common.errors import InputError
from modeling.codecs import CodecConfig

Frames = Shaped[np.ndarray, "T K"]  # a code from each RVQ codebook, or float latents


def frame_dtype(config: CodecConfig) -> type:
    """Return the type of this codec's frames: integer codes, or float latents."""
    return np.int32 if config.codebook_size else np.float32


def checked_frames(frames: Any, config: CodecConfig, what: str = "frames") -> Frames:
    """Return a user's frames as an array for this codec, or raise an `InputError` about `what`.

    JAX clamps a bad index without a word, so codes are checked here.
    """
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
