"""Where a request's time went, with compiling set apart."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Literal

import jax

Stage = Literal["reference", "prefill", "decode", "codec"]


@dataclass
class Timing:
    """Seconds. Requests that share a step share its time equally."""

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


_watching = threading.local()


def _note_span(event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
    spans = getattr(_watching, "spans", None)
    if spans is not None and event.startswith("/jax/core/compile/"):
        # An inner trace is reported before the outer one.
        while spans and spans[-1][0] >= start_time:
            spans.pop()
        spans.append((start_time, end_time))


jax.monitoring.register_event_time_span_listener(_note_span)


@contextmanager
def timed(stage: Stage, *timings: Timing) -> Iterator[None]:
    """Charge the block to `stage`, less the time spent tracing, compiling or reading the cache."""
    _watching.spans, start = [], time.perf_counter()
    try:
        yield
    finally:
        compiling = sum(end - begin for begin, end in _watching.spans)
        working = max(time.perf_counter() - start - compiling, 0.0)
        _watching.spans = None
        for timing in timings:
            setattr(timing, stage, getattr(timing, stage) + working / len(timings))
            timing.compile += compiling / len(timings)
