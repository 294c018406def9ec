"""Gradient checkpointing that keeps one layer's activations in memory at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree


def has_only_params(module: nn.Module) -> bool:
    """Whether `module` only reads its parameters, so that its layers can be applied apart."""
    return not any(map(module.is_mutable_collection, ("params", "intermediates")))


def checkpointed(layer: Callable[..., Any], params: PyTree, x: Array, *others: Any) -> Any:
    """Return `layer(params, x, *others)`, which a gradient computes again rather than keeps.

    Nothing waits for the gradients of `params`, so XLA may put them off to the end of the program,
    and hold the layer's activations until then. Here the gradient of `x` waits for them.
    """
    params, x = _with_gradients_together((params, x))
    return jax.checkpoint(layer)(params, x, *others)


@jax.custom_jvp
def _with_gradients_together(tree: PyTree) -> PyTree:
    return tree


@partial(_with_gradients_together.defjvp, symbolic_zeros=True)
def _join_tangents(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
    leaves, structure = jax.tree.flatten(tangents[0])
    nonzero = {
        index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)
    }
    joined = jax.lax.optimization_barrier(nonzero)
    leaves = [joined.get(index, leaf) for index, leaf in enumerate(leaves)]
    return primals[0], jax.tree.unflatten(structure, leaves)
