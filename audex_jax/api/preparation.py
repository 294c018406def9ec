"""Checking kernels and compiling in the background, while the weights download and load."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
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

log = logging.getLogger(__name__)


@dataclass
class _Attempt:
    """The work for one form of the weights."""

    params: Params
    backend: Future[Backend]
    compiled: Future[None] | None = None
    is_abandoned: threading.Event = field(default_factory=threading.Event)


class Preparation:
    """Call `start` as soon as the weights' shapes can be guessed, and again when they are known.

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
        self._attempt: _Attempt | None = None
        use_compile_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._attempt:
            self._attempt.is_abandoned.set()

    def start(self, head: Head, params: Params) -> None:
        """Prepare for weights of these shapes, unless that is under way."""
        earlier = self._attempt
        if earlier and earlier.params == params:
            return
        if earlier:
            log.info("The weights are not stored as was guessed, so the preparation starts again")
            earlier.is_abandoned.set()

        def backend() -> Backend:
            if earlier:  # two checks on one card would spoil each other's timings
                wait([earlier.backend])
            prepare_jax()
            return self._choose_backend(params, head)

        self._attempt = attempt = _Attempt(params, in_background(backend))
        if self._programs_for:
            attempt.compiled = in_background(partial(_compile, self._programs_for, attempt))

    def finish(self) -> Backend:
        """Wait for the last `start`, and return the backend or raise what choosing it raised."""
        assert self._attempt
        with waiting("Preparing the kernels, once for this machine and model"):
            backend = self._attempt.backend.result()
        if self._attempt.compiled:
            with waiting("Compiling the programs of the first request"):
                error = self._attempt.compiled.exception()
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
    for program in programs_for(attempt.params, backend):
        if attempt.is_abandoned.is_set():
            break
        compiling.append(in_background(partial(compile_in_turn, program.lower())))
    wait(compiling)
    for future in compiling:
        future.result()
