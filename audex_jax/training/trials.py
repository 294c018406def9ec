"""Knowing a user's loss or optimiser again, by what it gives for fixed inputs.

Their code would not tell. Two closures share it, and a new JAX compiles it to another program.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from audex_jax.common.caching import size_in_bytes
from modeling.weights import Params

TOLERANCE = 1e-4
OPTIMIZER_TOLERANCE = 1e-3
# How far a loss may move when the model's own arithmetic has, as on another device or JAX.
TOLERANCE_BY_DTYPE = {"float32": 1e-3}
ROUNDED_TOLERANCE = 5e-2

MAX_TRIED_UPDATES = 10_000
MINIATURE_SIZE = 4  # of each axis
UPDATES_AT_FULL_SIZE = 10


@dataclass(frozen=True)
class Trial:
    """What a function gave, and what code of ours gave for the same inputs."""

    values: list[float]
    control: list[float] = field(default_factory=list)
    tolerance: float = TOLERANCE
    tolerance_if_control_moves: float = TOLERANCE

    def agrees_with(self, earlier: "Trial") -> bool:
        if len(self.values) != len(earlier.values):
            return False
        is_same_arithmetic = self.control == earlier.control
        tolerance = self.tolerance if is_same_arithmetic else self.tolerance_if_control_moves
        return bool(np.allclose(self.values, earlier.values, rtol=tolerance, atol=0))


def try_loss(
    custom_loss: Callable[[Params, PyTree], Float[Array, ""]],
    usual_loss: Callable[[Params, PyTree], Float[Array, ""]],
    params: Params,
    inputs: PyTree,
    dtype: str,
) -> Trial:
    """The value and the gradient's norm of `custom_loss`, with those of `usual_loss` as control."""
    import optax  # slow to import

    def measure(loss: Callable[[Params, PyTree], Array]) -> list[float]:
        def value_and_norm(params: Params, inputs: PyTree) -> tuple[Array, Array]:
            value, grads = jax.value_and_grad(loss)(jax.tree.map(_displaced, params), inputs)
            return value, optax.tree.norm(grads)

        return _as_json(jax.jit(value_and_norm)(params, inputs))

    wider_tolerance = TOLERANCE_BY_DTYPE.get(dtype, ROUNDED_TOLERANCE)
    return Trial(measure(custom_loss), measure(usual_loss), TOLERANCE, wider_tolerance)


def _displaced(weight: Float[Array, "..."]) -> Float[Array, "..."]:
    """The weight as if it had been trained, since a penalty on its change is 0 at the start."""
    wave = (jnp.arange(weight.size) % 7 - 3).reshape(weight.shape) / 3
    amplitude = jnp.where(weight.any(), 0.05 * jnp.abs(weight), 0.02)
    return weight + amplitude * wave


def try_optimizer(optimizer: Any, params: Params, num_updates: int) -> Trial:
    """How far `optimizer` moves each leaf of a miniature of `params`, over the run's schedule."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, np.float32), params)
    miniatures = jax.tree.map(
        lambda leaf: leaf.update(shape=tuple(min(size, MINIATURE_SIZE) for size in leaf.shape)),
        shapes,
    )
    try:
        distances = _run_optimizer(optimizer, miniatures, min(num_updates, MAX_TRIED_UPDATES))
    except (TypeError, ValueError):  # it holds arrays of the real shapes, such as masks
        distances = _run_optimizer(optimizer, shapes, UPDATES_AT_FULL_SIZE)
    state_size = size_in_bytes(jax.eval_shape(optimizer.init, shapes))  # which shows any factoring
    return Trial([*distances, state_size], tolerance=OPTIMIZER_TOLERANCE)


def _run_optimizer(optimizer: Any, shapes: PyTree, num_updates: int) -> list[float]:
    """How far each leaf moves up and how far down, for made-up parameters and gradients."""
    from audex_jax.training.loop import compute_updates  # slow to import

    def ripple(shape: jax.ShapeDtypeStruct | Array, step: Array | int) -> Array:
        """Values from -1 to 2, mostly positive, whose pattern changes with each step."""
        places = jnp.arange(shape.size).reshape(shape.shape)
        return ((places * (step % 5 + 2) + step) % 11 - 3.4) / 3.3

    def params() -> Params:  # large, so that a small weight decay shows
        return jax.tree.map(lambda shape: 100 * (2 + ripple(shape, 0)), shapes)

    @jax.jit
    def update(state: PyTree, distances: Array, step: Array) -> tuple[PyTree, Array]:
        size = 10.0 ** (step * 4 % 9 - 6.0)  # from 1e-6 to 100, to show epsilon and clipping
        grads = jax.tree.map(lambda shape: size * ripple(shape, step), shapes)
        updates, state = compute_updates(optimizer, grads, state, params(), size)
        moves = []
        for leaf in jax.tree.leaves(updates):
            weighted = leaf * (2 + ripple(leaf, step))  # so that the direction counts too
            moves += [jax.nn.relu(weighted).sum(), jax.nn.relu(-weighted).sum()]
        return state, distances + jnp.stack(moves)

    state = jax.jit(lambda: optimizer.init(params()))()
    distances = np.zeros(2 * len(jax.tree.leaves(shapes)), np.float32)
    with jax.default_matmul_precision("highest"):
        for step in range(num_updates):
            state, distances = update(state, distances, np.int32(step))
    return _as_json(distances)


def _as_json(values: Any) -> list[float]:
    return np.nan_to_num(np.array(jax.device_get(values), float)).tolist()
