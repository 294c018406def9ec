"""The keys and the sizes of the arrays that caches hold."""

import hashlib

import jax
import numpy as np
from jaxtyping import PyTree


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
