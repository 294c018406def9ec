"""The child process that checks a file of cases. It prints a line for each, until one kills it."""

import faulthandler
import json
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from audex_jax.backend import timing
from audex_jax.backend.cases import Case
from audex_jax.backend.random_operands import Draw, Drawer
from modeling.ops.dispatch import Backend

CHECKED_DRAWS = (Draw(0), Draw(1, is_extreme=True))
MIN_CALL_SECONDS = 1e-7  # in case the ballast's noise hides a call's time
# Tolerances, as shares of the largest output.
EXACT = 1e-4
ROUNDED = 1e-2  # a sum in another order can round an operand to the next bfloat16


class Measurement(NamedTuple):
    """What the child process prints for one case."""

    error: float  # the worst, as a share of its tolerance
    fallback_seconds: float
    kernel_seconds: float


class Programs(NamedTuple):
    """A case's programs: two whose results are compared, and two loops that are timed."""

    reference: Any
    kernel: Any
    fallback_loop: Any
    kernel_loop: Any


def relative_error(actual: Any, expected: Any) -> float:
    """The largest error over the largest value. Ids must be equal, and NaN is infinitely wrong."""
    is_integer = jnp.issubdtype(expected.dtype, jnp.integer)
    actual = np.asarray(actual, np.float32)
    expected = np.asarray(expected, np.float32)
    scale = 1 if is_integer else max(np.abs(expected).max(), 1e-30)
    error = np.abs(actual - expected).max() / scale
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def programs_of(case: Case, platform: str) -> Programs:
    """A case's programs, each as a jitted function and the shapes of its arguments."""
    plain = Backend(platform)
    fallback = Backend(platform, fused_attention=case.library)
    kernel = replace(fallback, kernels=frozenset([case.call.variant]), interpret=platform == "cpu")
    rotation = timing.Rotation.of(case)

    def single_call(backend: Backend) -> tuple[Any, tuple[Any, ...]]:
        run = jax.jit(lambda state, others: case.run(backend, state, others), donate_argnums=0)
        return run, case.split(case.shapes)

    def timed_loop(backend: Backend) -> tuple[Any, tuple[Any, ...]]:
        return timing.build_loop(case, backend, rotation.turns), timing.loop_shapes(case, rotation)

    return Programs(
        reference=single_call(plain),
        kernel=single_call(kernel),
        fallback_loop=timed_loop(fallback),
        kernel_loop=timed_loop(kernel),
    )


def error_of(case: Case, actual: Any, expected: Any) -> float:
    """The worst error in any output, as a share of that output's tolerance."""
    dtypes = [operand.dtype for operand in jax.tree.leaves(case.shapes)]
    has_narrow_operand = any(
        jnp.issubdtype(dtype, jnp.floating) and dtype != jnp.float32 for dtype in dtypes
    )
    errors = []
    for output, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        is_rounded = has_narrow_operand or reference.dtype == jnp.bfloat16
        tolerance = ROUNDED if is_rounded else EXACT
        errors.append(relative_error(output, reference) / tolerance)
    return max(errors)


class Checker:
    """Measures cases on this process's device, and ends the process if a step takes too long."""

    def __init__(self, platform: str, time_limit: float) -> None:
        self._platform = platform
        self._time_limit = time_limit
        self._drawer = Drawer()
        self._ballast_seconds = 0.0

    def check(self, cases: list[Case]) -> None:
        """Print a `Measurement` of each case."""
        # All are compiled first, as XLA's autotuning would spoil a timing.
        with ThreadPoolExecutor() as pool:  # compiling releases the GIL, and lowering does not
            compiling = [self._start_compiling(case, pool) for case in cases]
            compiled = [Programs(*map(self._wait_for, futures)) for futures in compiling]
        for case, programs in zip(cases, compiled, strict=True):
            self._rewind_watchdog()
            error = self._error(case, programs)
            fallback_seconds, kernel_seconds = self._seconds(case, programs)
            measurement = Measurement(error, fallback_seconds, kernel_seconds)
            print(f"measured {json.dumps(measurement)}", flush=True)

    def _start_compiling(self, case: Case, pool: ThreadPoolExecutor) -> list[Future[Any]]:
        self._rewind_watchdog()
        programs = programs_of(case, self._platform)
        return [pool.submit(jitted.lower(*shapes).compile) for jitted, shapes in programs]

    def _wait_for(self, future: Future[Any]) -> Any:
        self._rewind_watchdog()
        return future.result()

    def _error(self, case: Case, programs: Programs) -> float:
        """The kernel's worst error over the draws, as a share of its tolerance."""

        def run(program: Any, draw: Draw) -> Any:
            # Each program uses up its state, so each gets a draw of its own. Only one result at a
            # time stays on the card.
            state, others = case.split(self._drawer.operands(case, draw))
            return jax.tree.map(np.array, program(state, others))

        errors = []
        for draw in CHECKED_DRAWS:
            expected = run(programs.reference, draw)
            actual = run(programs.kernel, draw)
            errors.append(error_of(case, actual, expected))
        return max(errors)

    def _seconds(self, case: Case, programs: Programs) -> list[float]:
        """The time of one call, without the kernel and with it."""
        rotation = timing.Rotation.of(case)
        ballast = None
        overhead = 0.0
        if shape := rotation.ballast_shape:
            ballast = jnp.ones(shape.shape, shape.dtype)
            overhead = self._time_ballast(case, rotation, ballast)
        states, copies = [], []
        for seed in range(rotation.copies):
            state, others = case.split(self._drawer.operands(case, Draw(seed)))
            states.append(state)
            copies.append(others)
        loops = (programs.fallback_loop, programs.kernel_loop)
        totals = timing.time_loops(loops, states, copies, ballast)
        calls = rotation.turns * rotation.copies
        return [max((total - overhead) / calls, MIN_CALL_SECONDS) for total in totals]

    def _time_ballast(self, case: Case, rotation: timing.Rotation, ballast: jax.Array) -> float:
        """The time of a loop that reads the ballast and makes no call. All cases share it."""
        if not self._ballast_seconds:
            loop = timing.build_loop(case, Backend(self._platform), rotation.turns)
            compiled = loop.lower([], [], ballast).compile()
            [self._ballast_seconds] = timing.time_loops([compiled], [], [], ballast)
        return self._ballast_seconds

    def _rewind_watchdog(self) -> None:
        # It needs no interpreter lock, which a call that hangs may hold.
        faulthandler.dump_traceback_later(self._time_limit, exit=True)


def main(platform: str, card: str, time_limit: str, file: str) -> None:
    faulthandler.dump_traceback_later(float(time_limit), exit=True)
    jax.config.update("jax_cuda_visible_devices", card)
    jax.devices(platform)
    cases: list[Case] = pickle.loads(Path(file).read_bytes())
    print("ready", flush=True)
    checker = Checker(platform, float(time_limit))
    for _, kernel_cases in groupby(cases, lambda case: case.call.variant):
        checker.check(list(kernel_cases))


if __name__ == "__main__":
    main(*sys.argv[1:])
