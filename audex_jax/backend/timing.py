"""Timing a call as a model makes it: with its state in place, and its weights not in the L2 cache.

A call takes microseconds, less than the host needs to launch a program. So a program is a loop of
milliseconds, and each turn of it makes the call on several copies of the operands.
"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from audex_jax.backend.cases import Case, Operands
from audex_jax.common.caching import size_in_bytes
from modeling.ops.dispatch import Backend

TURN_BYTES = 128 * 10**6  # an H100 has 50 MB of L2, and an H200 has 60
LOOP_BYTES = 16 * 10**9  # over 3 ms of either's memory
MAX_COPIES = 8  # each is a call to compile, so smaller operands are topped up with ballast
ROUNDS = 5


class Rotation(NamedTuple):
    """The size of a timed loop: how many copies of the operands it cycles through, how often."""

    copies: int
    has_ballast: bool  # whether each turn also reads an array of `TURN_BYTES`
    turns: int

    @classmethod
    def of(cls, case: Case) -> "Rotation":
        """The fewest copies with which a turn outgrows the L2 cache, or else ballast."""
        for copies in range(1, MAX_COPIES + 1):
            turn_bytes = bytes_read(case, copies)
            if turn_bytes >= TURN_BYTES:
                return cls(copies, has_ballast=False, turns=math.ceil(LOOP_BYTES / turn_bytes))
        return cls(MAX_COPIES, has_ballast=True, turns=LOOP_BYTES // TURN_BYTES)

    @property
    def ballast_shape(self) -> jax.ShapeDtypeStruct | None:
        return jax.ShapeDtypeStruct((TURN_BYTES // 4,), jnp.float32) if self.has_ballast else None


def bytes_read(case: Case, copies: int) -> float:
    """How many distinct bytes a kernel reads in so many usual draws of the operands."""
    sizes: dict[str, float] = {name: size_in_bytes(tree) for name, tree in case.shapes.items()}
    if "cache" in sizes:
        sizes["cache"] /= 2  # only the filled part is read
    expert_bytes = sizes.pop("experts", 0)
    if expert_bytes:  # the copies share the experts, and differ in those that they choose
        config = case.call.static["config"]
        tokens = copies * len(case.shapes["x"])
        unchosen_share = (1 - config.chosen / config.experts) ** tokens
        expert_bytes *= 1 - unchosen_share
    return expert_bytes + copies * sum(sizes.values())


def build_loop(case: Case, backend: Backend, turns: int) -> Any:
    """A jitted loop of `turns` turns, each of which makes the call on every copy.

    It is `(states, copies, ballast) -> (states, outputs)`, with a state and operands for each copy.
    """

    def output_of(state: Any, operands: Operands) -> Any:
        output, _ = case.run(backend, state, operands)
        return output

    def run(states: list[Any], copies: list[Operands], ballast: jax.Array | None) -> Any:
        def turn(_: Any, carry: Any) -> Any:
            states, outputs, total = carry
            latest = (outputs[-1:], total)
            for index, operands in enumerate(copies):
                # Or XLA would lift the call out of the loop, or run the calls side by side. A
                # state must not pass through a barrier, as XLA would then copy it.
                operands, _ = jax.lax.optimization_barrier((operands, latest))
                outputs[index], states[index] = case.run(backend, states[index], operands)
                latest = outputs[index]
            if ballast is not None:
                values, _ = jax.lax.optimization_barrier((ballast, latest))
                total += values.sum()
            return states, outputs, total

        shapes = [
            jax.eval_shape(output_of, state, operands)
            for state, operands in zip(states, copies, strict=True)
        ]
        outputs = jax.tree.map(jnp.zeros_like, shapes)
        # With a count that is known, the device need not ask the host whether to go on.
        states, *rest = jax.lax.fori_loop(0, turns, turn, (states, outputs, jnp.float32(0)))
        return states, rest

    return jax.jit(run, donate_argnums=0)


def loop_shapes(case: Case, rotation: Rotation) -> tuple[Any, ...]:
    """The shapes of the arguments of `build_loop`'s loop."""
    state, others = case.split(case.shapes)
    return [state] * rotation.copies, [others] * rotation.copies, rotation.ballast_shape


def time_loops(
    loops: Sequence[Any], states: list[Any], copies: list[Operands], ballast: jax.Array | None
) -> list[float]:
    """The best time of each loop. They take turns, so other work on the card slows them alike."""
    best = [math.inf] * len(loops)
    for _ in range(ROUNDS):
        for index, loop in enumerate(loops):
            start = time.perf_counter()
            states, _ = jax.block_until_ready(loop(states, copies, ballast))
            best[index] = min(best[index], time.perf_counter() - start)
    return best
