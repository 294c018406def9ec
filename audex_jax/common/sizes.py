"""Rounding sizes up, so that many requests share few compiled programs."""

import numpy as np
from jax.sharding import Mesh

from modeling.axes import RULES


def bucket(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(1 << (size - 1).bit_length(), least)


def round_up(size: int, step: int) -> int:
    return size + -size % step


def data_shards(mesh: Mesh | None) -> int:
    return mesh.shape[RULES["slots"]] if mesh else 1


def slots_for(count: int, mesh: Mesh | None) -> int:
    """Enough for `count` requests, with the same number on each `data` shard."""
    return round_up(count, data_shards(mesh))


def padded(array: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    widths = [(0, (size - length) * (at == axis)) for at, length in enumerate(array.shape)]
    return np.pad(array, widths)


def padded_to_multiple(array: np.ndarray, step: int) -> np.ndarray:
    return padded(array, round_up(len(array), step))
