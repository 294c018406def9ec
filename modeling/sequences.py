"""Fixed-shape operations on batches whose rows differ in length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree, Shaped


def length_mask(n_valid: Int[Array, " B"], length: int) -> Bool[Array, "B length"]:
    return jnp.arange(length) < n_valid[:, None]


def zero_padding(x: Shaped[Array, "B T C"], n_valid: Int[Array, " B"]) -> Shaped[Array, "B T C"]:
    return jnp.where(length_mask(n_valid, x.shape[1])[..., None], x, 0)


def take_window(
    rows: Shaped[Array, "B T C"], start: Int[Array, " B"], size: int
) -> Shaped[Array, "B size C"]:
    if rows.shape[1] == size + 1:  # a decode step, where a select is cheaper than a gather
        return jnp.where(start[:, None, None] > 0, rows[:, 1:], rows[:, :-1])
    return jax.vmap(lambda row, at: jax.lax.dynamic_slice_in_dim(row, at, size))(rows, start)


def append(
    old: Shaped[Array, "B S C"], n_old: Int[Array, " B"], new: Shaped[Array, "B T C"]
) -> Shaped[Array, "B S+T C"]:
    """`new` straight after the first `n_old` entries of each row."""
    room = jnp.pad(old, ((0, 0), (0, new.shape[1]), (0, 0)))
    return jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(room, new, n_old, 0)


def resized(state: PyTree[Array], like: PyTree) -> PyTree[Array]:
    """`state` cut or padded with zeros to the shapes of `like`: a cache of another capacity."""

    def pad(leaf: Array, other: jax.ShapeDtypeStruct) -> Array:
        ends = [(0, b - a, 0) for a, b in zip(leaf.shape, other.shape, strict=True)]
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), ends)

    return jax.tree.map(pad, state, like)
