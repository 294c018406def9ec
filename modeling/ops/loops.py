"""A loop whose count of turns is data, and which can be differentiated all the same.

JAX has no gradient for a `while_loop`. A scan of conditionals has one, but it copies each operand
whole in every turn. Here a turn and its derivatives touch only the slices that the turn reads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, linear_call
from jaxtyping import Array, Float, Int, PyTree

Leaves = dict[int, Array]  # some of a tree's leaves, by their positions


class Turns(NamedTuple):
    """What each turn of a loop reads and writes, as indices along the arrays' first axes."""

    count: Int[Array, ""]  # type: ignore[assignment]
    sources: PyTree[Int[Array, "turns ..."]]  # for each leaf of the operands
    targets: Int[Array, "turns rows"]  # one that lies past the result's end is dropped


def sum_over_turns(
    function: Callable[[Any], Float[Array, "rows D"]],
    operands: PyTree[Array],
    turns: Turns,
    shape: tuple[int, int],
    name: str,
) -> Float[Array, "N D"]:
    """In each turn, apply `function` to slices of `operands` and add its rows to the result.

    The loop and the loops of its derivatives have `name` in the compiled program.
    """
    leaves, structure = jax.tree.flatten(operands)
    sources = jax.tree.leaves(turns.sources)

    def on_leaves(slices: Leaves) -> Array:
        return function(jax.tree.unflatten(structure, [slices[index] for index in sorted(slices)]))

    loop = _Loop(on_leaves, shape, name)
    return _run(loop, dict(enumerate(leaves)), turns._replace(sources=sources))


class _Loop(NamedTuple):
    """What is static of a loop."""

    function: Callable[[Leaves], Array]
    shape: tuple[int, int]
    name: str

    def repeat(self, turns: Turns, body: Callable[[Array, Any], Any], initial: Any) -> Any:
        with jax.named_scope(self.name):
            return jax.lax.fori_loop(0, turns.count, body, initial)

    def add_up(self, turns: Turns, rows_of: Callable[[Array], Array]) -> Float[Array, "N D"]:
        """The sum of `rows_of(turn)`, each at its turn's targets."""

        def add_rows(turn: Array, total: Array) -> Array:
            return total.at[turns.targets[turn]].add(rows_of(turn), mode="drop")

        return self.repeat(turns, add_rows, jnp.zeros(self.shape))


def _slices(leaves: Leaves, turns: Turns, turn: Array) -> Leaves:
    return {index: leaf[turns.sources[index][turn]] for index, leaf in leaves.items()}


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(loop: _Loop, leaves: Leaves, turns: Turns) -> Float[Array, "N D"]:
    return loop.add_up(turns, lambda turn: loop.function(_slices(leaves, turns, turn)))


@partial(_run.defjvp, symbolic_zeros=True)
def _differentiate(loop: _Loop, primals: Any, tangents: Any) -> tuple[Array, Array]:
    leaf_tangents, _ = tangents
    # A frozen leaf is left out, so no gradient of its size is ever made.
    nonzero = {
        index: tangent
        for index, tangent in leaf_tangents.items()
        if not isinstance(tangent, SymbolicZero)
    }
    pull_back = partial(_pull_back, loop, tuple(nonzero))
    tangent = linear_call(partial(_push_forward, loop), pull_back, primals, nonzero)
    return _run(loop, *primals), tangent


def _push_forward(loop: _Loop, primals: Any, tangents: Leaves) -> Float[Array, "N D"]:
    """The result's tangent, from those of some leaves."""
    leaves, turns = primals

    def rows_of(turn: Array) -> Array:
        slices = _slices(leaves, turns, turn)
        varying = {index: slices[index] for index in tangents}
        _, rows = jax.jvp(
            lambda varying: loop.function(slices | varying),
            (varying,),
            (_slices(tangents, turns, turn),),
        )
        return rows

    return loop.add_up(turns, rows_of)


def _pull_back(
    loop: _Loop, indices: tuple[int, ...], primals: Any, cotangent: Float[Array, "N D"]
) -> Leaves:
    """The gradients of the leaves at `indices`. Each turn is computed again, and none is kept."""
    leaves, turns = primals

    def add_gradients(turn: Array, totals: Leaves) -> Leaves:
        slices = _slices(leaves, turns, turn)
        varying = {index: slices[index] for index in indices}
        _, pull_back = jax.vjp(lambda varying: loop.function(slices | varying), varying)
        (gradients,) = pull_back(cotangent.at[turns.targets[turn]].get(mode="fill", fill_value=0))
        new_totals = {}
        for index, total in totals.items():
            gradient = gradients[index].astype(jnp.float32)
            new_totals[index] = total.at[turns.sources[index][turn]].add(gradient, mode="drop")
        return new_totals

    # Without the barrier, XLA would fill every layer's sums with zeros long before they are needed.
    zero, cotangent = jax.lax.optimization_barrier((jnp.float32(0), cotangent))
    zeros = {index: jnp.broadcast_to(zero, leaves[index].shape) for index in indices}
    totals = loop.repeat(turns, add_gradients, zeros)
    return {index: total.astype(leaves[index].dtype) for index, total in totals.items()}
