"""Rounding sizes up, so that many requests share few compiled programs."""

import numpy as np
from jax.sharding import Mesh

from modeling.axes import RULES


def bucket(size: int, least: int = 1) -> int:
    """`size` rounded up to a power of two, or `least` if that is more."""
    return max(1 << (size - 1).bit_length(), least)


def round_up(size: int, step: int) -> int:
    """`size` rounded up to a multiple of `step`."""
    return size + -size % step


def widest_batch(most: int, item_bytes: float, budget: float) -> int:
    """The greatest power of two, up to `most`, of items that fit `budget`. It is at least 1."""
    fitting = int(min(budget // max(item_bytes, 1), most))
    return 1 << max(fitting.bit_length() - 1, 0)


def data_shards(mesh: Mesh | None) -> int:
    """Into how many shards the mesh divides a batch."""
    return mesh.shape[RULES["slots"]] if mesh else 1


def slots_for(count: int, mesh: Mesh | None) -> int:
    """Enough slots for `count` requests, with the same number on each `data` shard."""
    return round_up(count, data_shards(mesh))


def padded(array: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """A copy with zeros after the end of `axis`, up to `size`. `np.pad` takes ten times as long."""
    array = np.asarray(array)
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis=axis)


def padded_to_multiple(array: np.ndarray, step: int) -> np.ndarray:
    """A copy with zeros after the end of the first axis, up to a multiple of `step`."""
    return padded(array, round_up(len(array), step))
