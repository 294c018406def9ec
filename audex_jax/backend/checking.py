"""The child process that checks a file of cases. It prints a line for each, until one kills it."""

import faulthandler
import json
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from audex_jax.backend import timing
from audex_jax.backend.cases import Case
from audex_jax.backend.random_operands import Draw, Drawer
from audex_jax.backend.trials import EXACT, ROUNDED, relative_error
from modeling.ops.dispatch import Backend

CHECKED_DRAWS = (Draw(0), Draw(1, is_extreme=True))
LEAST_SECONDS = 1e-7  # of a call, should the ballast's noise hide it


class Measurement(NamedTuple):
    error: float  # the worst, as a share of its tolerance
    fallback_seconds: float
    kernel_seconds: float


class Programs(NamedTuple):
    """Of one case: jitted, lowered or compiled."""

    reference: Any
    kernel: Any
    fallback_loop: Any
    kernel_loop: Any


def programs_of(case: Case, platform: str) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each of `Programs` under `jit`, with the shapes of its arguments."""
    plain = Backend(platform)
    fallback = Backend(platform, fused_attention=case.library)
    kernel = Backend(platform, frozenset([case.call.variant]), platform == "cpu", case.library)
    rotation = timing.Rotation.of(case)

    def once(backend: Backend) -> tuple[Any, tuple[Any, ...]]:
        run = jax.jit(lambda state, others: case.run(backend, state, others), donate_argnums=0)
        return run, case.split(case.shapes)

    def looped(backend: Backend) -> tuple[Any, tuple[Any, ...]]:
        return timing.loop_of(case, backend, rotation.turns), timing.loop_shapes(case, rotation)

    return [once(plain), once(kernel), looped(fallback), looped(kernel)]


def error_of(case: Case, got: Any, want: Any) -> float:
    """The worst error in any output, as a share of that output's tolerance."""
    floats = [a for a in jax.tree.leaves(case.shapes) if jnp.issubdtype(a.dtype, jnp.floating)]
    rounds_operands = any(leaf.dtype != jnp.float32 for leaf in floats)
    shares = []
    for found, right in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        is_rounded = rounds_operands or right.dtype == jnp.bfloat16
        shares.append(relative_error(found, right) / (ROUNDED if is_rounded else EXACT))
    return max(shares)


class Checker:
    def __init__(self, platform: str, time_limit: float) -> None:
        self._platform, self._time_limit = platform, time_limit
        self._drawer, self._ballast_seconds = Drawer(), 0.0

    def check(self, cases: list[Case]) -> None:
        """Compile all the cases first, as XLA's autotuning would spoil a timing."""
        with ThreadPoolExecutor() as pool:  # compiling releases the GIL, and lowering does not
            compiling = [self._start_compiling(case, pool) for case in cases]
            compiled = [Programs(*map(self._result, futures)) for futures in compiling]
        for case, programs in zip(cases, compiled, strict=True):
            self._rewind_watchdog()
            found = Measurement(self._error(case, programs), *self._seconds(case, programs))
            print(f"measured {json.dumps(found)}", flush=True)

    def _start_compiling(self, case: Case, pool: ThreadPoolExecutor) -> list[Future[Any]]:
        self._rewind_watchdog()
        programs = programs_of(case, self._platform)
        return [pool.submit(jitted.lower(*shapes).compile) for jitted, shapes in programs]

    def _result(self, future: Future[Any]) -> Any:
        self._rewind_watchdog()
        return future.result()

    def _error(self, case: Case, programs: Programs) -> float:
        errors = []
        for draw in CHECKED_DRAWS:
            # Each program uses up its state, and only one result at a time stays on the card.
            want, got = (
                jax.tree.map(np.array, program(*case.split(self._drawer.operands(case, draw))))
                for program in (programs.reference, programs.kernel)
            )
            errors.append(error_of(case, got, want))
        return max(errors)

    def _seconds(self, case: Case, programs: Programs) -> list[float]:
        """Of one call, without the kernel and with it."""
        rotation = timing.Rotation.of(case)
        ballast, overhead = None, 0.0
        if shape := rotation.ballast_shape:
            ballast = jnp.ones(shape.shape, shape.dtype)
            if not self._ballast_seconds:
                alone = timing.loop_of(case, Backend(self._platform), rotation.turns)
                compiled = alone.lower([], [], ballast).compile()
                [self._ballast_seconds] = timing.least_seconds([compiled], [], [], ballast)
            overhead = self._ballast_seconds
        draws = [case.split(self._drawer.operands(case, Draw(n))) for n in range(rotation.copies)]
        states, copies = map(list, zip(*draws, strict=True))
        loops = (programs.fallback_loop, programs.kernel_loop)
        totals = timing.least_seconds(loops, states, copies, ballast)
        calls = rotation.turns * rotation.copies
        return [max((total - overhead) / calls, LEAST_SECONDS) for total in totals]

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
    for _, of_one_kernel in groupby(cases, lambda case: case.call.variant):
        checker.check(list(of_one_kernel))


if __name__ == "__main__":
    main(*sys.argv[1:])
