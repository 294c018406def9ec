"""Where a request's time went, with compiling set apart."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Literal

import jax

from audex_jax.common.waits import say_later

Stage = Literal["reference", "prefill", "decode", "codec"]

# The starts of the names of events in `jax.monitoring`.
EVENTS = "/audex_jax/"
COMPILE_EVENTS = "/jax/core/compile/"


@dataclass
class Timing:
    """The seconds spent in each stage. Requests that share a step share its time equally."""

    reference: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    codec: float = 0.0
    compile: float = 0.0

    @property
    def total(self) -> float:
        return sum(astuple(self))

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass
class _Compiling:
    """What JAX has traced and compiled during one timed block."""

    stage: Stage
    spans: list[tuple[float, float]] = field(default_factory=list)
    depth: int = 0  # of the spans that have begun and not ended
    notice: threading.Timer | None = None

    def begin(self) -> None:
        self.depth += 1
        if self.notice is None:
            reason = f"Compiling the {self.stage} program for a new shape"
            self.notice = say_later(reason, still_applies=lambda: self.depth > 0)

    def end(self, start_time: float, end_time: float) -> None:
        self.depth -= 1
        # An inner trace is reported before the outer one.
        while self.spans and self.spans[-1][0] >= start_time:
            self.spans.pop()
        self.spans.append((start_time, end_time))


class _TimedBlock(threading.local):
    """The timed block that this thread is in, if any."""

    compiling: _Compiling | None = None


_current = _TimedBlock()


def _on_event_start(event: str, value: float, **kwargs: str | int) -> None:
    if _current.compiling and event.startswith(COMPILE_EVENTS):
        _current.compiling.begin()


def _on_event_end(event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
    if _current.compiling and event.startswith(COMPILE_EVENTS):
        _current.compiling.end(start_time, end_time)


jax.monitoring.register_scalar_listener(_on_event_start)
jax.monitoring.register_event_time_span_listener(_on_event_end)


@contextmanager
def reported(phase: str) -> Iterator[None]:
    """Tell the listeners of `jax.monitoring` when the block began and ended."""
    start = time.time()
    try:
        yield
    finally:
        jax.monitoring.record_event_time_span(EVENTS + phase, start, time.time())


@contextmanager
def timed(stage: Stage, *timings: Timing) -> Iterator[None]:
    """Add the block's time to `stage`, shared equally among `timings`.

    Time spent tracing, compiling or reading the compilation cache is added to `compile` instead.
    """
    compiling = _Compiling(stage)
    _current.compiling = compiling
    start = time.perf_counter()
    try:
        with reported(f"speech/{stage}"):
            yield
    finally:
        _current.compiling = None
        if compiling.notice:
            compiling.notice.cancel()
        compile_seconds = sum(end - begin for begin, end in compiling.spans)
        stage_seconds = max(time.perf_counter() - start - compile_seconds, 0.0)
        for timing in timings:
            setattr(timing, stage, getattr(timing, stage) + stage_seconds / len(timings))
            timing.compile += compile_seconds / len(timings)
