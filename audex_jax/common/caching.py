"""Keeping what was computed from some content, within a bound on memory."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

T = TypeVar("T")


def content_digest(tree: PyTree) -> str:
    """A digest of the types, shapes and values of a tree's arrays."""
    digest = hashlib.sha256()
    for leaf in map(np.ascontiguousarray, jax.tree.leaves(tree)):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode())
        digest.update(leaf.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def size_in_bytes(tree: PyTree) -> int:
    """The total size of a tree's arrays, which need hold no values."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class BoundedCache(Generic[T]):
    """Values by key. The least recently used go when their arrays exceed `max_bytes`."""

    def __init__(self, max_bytes: int, arrays_of: Callable[[T], PyTree] = lambda x: x) -> None:
        self.max_bytes, self._arrays_of = max_bytes, arrays_of
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self.find(key)
        return self.put(key, make()) if found is None else found

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            size = size_in_bytes(self._arrays_of(value))
            _, replaced_size = self._entries.pop(key, (None, 0))
            self._entries[key] = (value, size)
            self._bytes += size - replaced_size
            while self._bytes > self.max_bytes:
                _, (_, dropped_size) = self._entries.popitem(last=False)
                self._bytes -= dropped_size
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0
