"""The child process that checks kernels. It prints a line of JSON for each, until one kills it."""

import faulthandler
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from audex_jax.backend.catalogue import KERNELS
from audex_jax.backend.trials import Trial
from modeling.ops.dispatch import Backend, using

# One call takes microseconds, less than Python needs to launch it, so a program holds several.
CALLS, PROGRAMS, ROUNDS = 8, 10, 5


class Measurement(NamedTuple):
    error: float  # the worst, as a share of its tolerance
    speedup: float  # the geometric mean


def repeated(trial: Trial, backend: Backend) -> Any:
    def run(*operands: Any) -> list[Any]:
        results = []
        for index in range(CALLS):
            with using(backend):
                result = trial.call(*operands)
            # Or XLA would merge the calls, or run them side by side.
            operands, result = jax.lax.optimization_barrier((operands, result))
            if trial.has_state and index + 1 < CALLS:
                operands, result = (operands[0], result[1], *operands[2:]), result[0]
            results.append(result)
        return results

    return jax.jit(run)


def measure(name: str) -> Measurement:
    platform, errors, speedups = jax.default_backend(), [], []
    backends = Backend(platform), Backend(platform, frozenset([name]), interpret=platform == "cpu")
    trials = [make() for make in KERNELS[name]]
    with ThreadPoolExecutor() as pool:  # compiling takes most of the time, and releases the GIL
        pairs = [
            [pool.submit(repeated(trial, own).lower(*trial.operands).compile) for own in backends]
            for trial in trials
        ]
    for trial, pair in zip(trials, pairs, strict=True):
        operands = jax.device_put(trial.operands)
        plain, kernel = (program.result() for program in pair)
        want, got = jax.block_until_ready((plain(*operands), kernel(*operands)))
        speedups.append(_seconds(plain, operands) / _seconds(kernel, operands))
        for own in (got, kernel(*operands)):  # a race may spare the first run
            errors.append(trial.error(own, want) / trial.tolerance)
    return Measurement(max(errors), statistics.geometric_mean(speedups))


def _seconds(program: Callable[..., Any], operands: tuple[Any, ...]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(PROGRAMS):
            result = program(*operands)
        jax.block_until_ready(result)
        times.append(time.perf_counter() - start)
    return min(times)


def main(platform: str, card: str, time_limit: str, *names: str) -> None:
    # This watchdog needs no interpreter lock, which a call that hangs may hold.
    faulthandler.dump_traceback_later(float(time_limit), exit=True)
    jax.config.update("jax_cuda_visible_devices", card)
    jax.devices(platform)
    print("ready", flush=True)
    for name in names:
        faulthandler.dump_traceback_later(float(time_limit), exit=True)
        print(f"measured {json.dumps(measure(name))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
