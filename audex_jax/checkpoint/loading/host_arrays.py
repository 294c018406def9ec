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
    """An array that is aligned well enough for a CPU device to take it without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def settled(value: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """`value` as from `allocate`, and as `dtype`. It is copied only if it must be."""
    dtype = value.dtype if dtype is None else dtype
    owner = value.base if isinstance(value.base, np.ndarray) else value
    is_whole = owner.nbytes <= value.nbytes + ALIGNMENT
    is_aligned = value.flags.c_contiguous and not value.ctypes.data % ALIGNMENT
    if value.dtype == dtype and is_aligned and is_whole:
        return value
    copy = allocate(value.shape, dtype)
    np.copyto(copy, value, casting="unsafe")
    return copy


def on_host(leaf: Any) -> np.ndarray:
    """By way of a copy, since a device array keeps whatever was fetched from it alive."""
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:  # every host must ask
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True))
    return np.asarray(jax.device_put(leaf, may_alias=False))


def joined(parts: Iterable[Any], length: int) -> Any:
    """Trees of arrays end to end along their first axis, with only one part held at a time."""
    whole, filled = None, 0
    for part in parts:
        if whole is None:
            whole = jax.tree.map(lambda leaf: allocate((length, *leaf.shape[1:]), leaf.dtype), part)
        for target, leaf in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            target[filled : filled + len(leaf)] = leaf
        filled += part.shape[0]
    return whole
