"""Checking kernels and compiling in the background, while the weights download and load."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from jax.sharding import Mesh
from jax.stages import Lowered, Traced

from audex_jax.backend.compiled import use_compile_cache
from audex_jax.backend.programs import prepare_jax
from audex_jax.backend.selection import choose_backend
from audex_jax.common.background import in_background
from audex_jax.common.waits import waiting
from modeling.ops.dispatch import Backend
from modeling.weights import Params
from sampling.step import Head

# From the shapes of a language model's weights and its backend, to what should be compiled.
ProgramsFor = Callable[[Params, Backend], Iterable[Traced]]

COMPILING_AT_ONCE = 4  # each takes host memory, and XLA has threads of its own
INTERRUPTED = 130  # the exit status after Ctrl-C

log = logging.getLogger(__name__)


@dataclass
class _Attempt:
    """The work for one form of the weights."""

    params: Params
    backend: Future[Backend]
    compiled: Future[None] | None = None
    is_abandoned: threading.Event = field(default_factory=threading.Event)


class Preparation:
    """Chooses the kernels and compiles programs in background threads.

    Call `start` as soon as the weights' shapes can be guessed, and again when they are known.
    Leaving its `with` block abandons whatever has not begun.
    """

    def __init__(
        self,
        kernels: str,
        attention: str,
        mesh: Mesh | None,
        programs_for: ProgramsFor | None = None,
    ) -> None:
        self._choose_backend = partial(choose_backend, kernels, attention, mesh=mesh)
        self._programs_for = programs_for
        self._attempts: list[_Attempt] = []
        use_compile_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for attempt in self._attempts:
            attempt.is_abandoned.set()
            if attempt.backend.done() and attempt.compiled and not attempt.compiled.done():
                atexit.register(_exit_safely, attempt.compiled, kind is KeyboardInterrupt)

    def start(self, head: Head, params: Params) -> None:
        """Prepare for weights of these shapes, unless that is under way."""
        earlier = self._attempts[-1] if self._attempts else None
        if earlier and earlier.params == params:
            return
        if earlier:
            log.info("The weights are not stored as was guessed, so the preparation starts again")
            earlier.is_abandoned.set()

        def choose() -> Backend:
            if earlier:  # two checks on one card would spoil each other's timings
                wait([earlier.backend])
            prepare_jax()
            return self._choose_backend(params, head)

        attempt = _Attempt(params, in_background(choose))
        self._attempts.append(attempt)
        if self._programs_for:
            attempt.compiled = in_background(partial(_compile, self._programs_for, attempt))

    def finish(self) -> Backend:
        """Wait for the last `start`, and return the backend or raise what choosing it raised."""
        attempt = self._attempts[-1]
        with waiting("Preparing the kernels, once for this machine and model"):
            backend = attempt.backend.result()
        if attempt.compiled:
            with waiting("Compiling the programs of the first request"):
                error = attempt.compiled.exception()
            if error:  # if the fault is not in compiling ahead, the request itself will raise it
                log.warning("Compiling ahead failed, so it is left to the request: %r", error)
        return backend


def _compile(programs_for: ProgramsFor, attempt: _Attempt) -> None:
    """Lower the programs in turn, which holds the GIL, and compile them side by side."""
    backend = attempt.backend.result()
    if attempt.is_abandoned.is_set():
        return
    turns = threading.Semaphore(COMPILING_AT_ONCE)

    def compile_in_turn(lowered: Lowered) -> None:
        with turns:
            if not attempt.is_abandoned.is_set():
                lowered.compile()

    compiling = []
    try:
        for program in programs_for(attempt.params, backend):
            if attempt.is_abandoned.is_set():
                break
            compiling.append(in_background(partial(compile_in_turn, program.lower())))
    finally:
        wait(compiling)
    for future in compiling:
        future.result()


def _exit_safely(compiled: Future[None], is_interrupted: bool) -> None:
    """Keep Python from shutting down under XLA's compiler, which cannot be stopped and would crash.

    After Ctrl-C the process ends at once. Otherwise it waits, since its status is not known here.
    """
    if not is_interrupted:
        with suppress(KeyboardInterrupt), waiting("Waiting for the compiler to stop"):
            wait([compiled])
    if not compiled.done():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(INTERRUPTED)
