"""Giving a batch's cache another shape, without holding it twice."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from modeling.sequences import resized
from modeling.sharding import state_shardings
from sampling import step
from sampling.step import DecodeConfig


class Size(NamedTuple):
    """A batch's slots, and the positions that each has room for."""

    slots: int
    capacity: int


def leaf_forms(config: DecodeConfig, size: Size) -> list[tuple[tuple[int, ...], Any]]:
    """Return the shape of each leaf of a cache, and its sharding if there is a mesh."""
    cache = step.empty_cache.eval_shape(replace(config, mesh=None), *size)
    shapes = [leaf.shape for leaf in jax.tree.leaves(cache)]
    if not config.mesh:
        return [(shape, None) for shape in shapes]
    shardings = jax.tree.leaves(state_shardings(cache, config.head.backbone, config.mesh))
    return list(zip(shapes, shardings, strict=True))


def sizes_between(old: Size, new: Size) -> list[Size]:
    """Return a path to `new` that changes slots and capacity in turn, to need few programs."""
    fewer = min(old.slots, new.slots)
    return [Size(fewer, old.capacity), Size(fewer, new.capacity), new]


def resize_leaves(config: DecodeConfig, leaves: list[Array], size: Size) -> None:
    """Cut each of `leaves` to `size`, or pad it with zeros. Each is freed before the next grows."""
    for index, (shape, sharding) in enumerate(leaf_forms(config, size)):
        if leaves[index].shape != shape:
            leaves[index] = resize_leaf(leaves[index], shape, sharding).block_until_ready()


@jax.jit(static_argnums=(1, 2))
def resize_leaf(leaf: Array, shape: tuple[int, ...], sharding: Any) -> Array:
    """Cut `leaf` to `shape`, or pad it with zeros."""
    leaf = resized(leaf, jax.ShapeDtypeStruct(shape, leaf.dtype))
    return leaf if sharding is None else jax.lax.with_sharding_constraint(leaf, sharding)
