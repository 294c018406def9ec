"""Host arrays that are built in place, so that loading holds little besides the weights."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import DTypeLike

ALIGNMENT = 64


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that is aligned well enough for a CPU device to take it without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def as_aligned(value: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """`value` as `dtype`, in memory like that from `allocate`. It is copied only if it must be."""
    dtype = value.dtype if dtype is None else dtype
    owner = value.base if isinstance(value.base, np.ndarray) else value
    is_whole = owner.nbytes <= value.nbytes + ALIGNMENT  # a slice would keep all its owner alive
    is_aligned = value.flags.c_contiguous and value.ctypes.data % ALIGNMENT == 0
    if value.dtype == dtype and is_aligned and is_whole:
        return value
    copy = allocate(value.shape, dtype)
    np.copyto(copy, value, casting="unsafe")
    return copy


def on_host(leaf: Any) -> np.ndarray:
    """Fetch a whole array to this host."""
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:  # every host must ask
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True))
    # It goes by way of a copy, since a device array keeps whatever was fetched from it alive.
    return np.asarray(jax.device_put(leaf, may_alias=False))


def concatenate_parts(parts: Iterable[Any], length: int) -> Any:
    """Join trees of arrays along their first axis to `length`, holding one part at a time."""
    whole = None
    filled = 0
    for part in parts:
        if whole is None:
            whole = jax.tree.map(lambda leaf: allocate((length, *leaf.shape[1:]), leaf.dtype), part)
        for target, leaf in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            target[filled : filled + len(leaf)] = leaf
        filled += part.shape[0]
    return whole
