"""The texts that the benchmarks speak, and the ways of timing that they share."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import audex_jax
from eval.sets import select
from scripts.benchmarks.machine import time_call

TEXTS = [sentence.text for sentence in select("en-24").sentences]


class BatchSpeed(NamedTuple):
    """How fast a batch was spoken, apart from compiling."""

    steps_per_second: float  # summed over the batch
    rtf: float


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """The median time of `work`, after one run that compiles."""
    work()
    return statistics.median(time_call(work) for _ in range(repeats))


def median_first_audio(tts: audex_jax.TTS, texts: Sequence[str], **options: Any) -> float:
    """The median wait for a stream's first chunk. The first text compiles, and is left out."""
    waits = []
    for text in texts:
        start = time.perf_counter()
        with tts.stream(text, **options) as stream:
            next(stream)
            waits.append(time.perf_counter() - start)
    return statistics.median(waits[1:])


def time_batch(tts: audex_jax.TTS, texts: Sequence[str], **options: Any) -> BatchSpeed:
    """Speak all the texts in one batch."""
    speeches = tts.speak_many(texts, batch_size=len(texts), **options)
    timing = sum((speech.timing for speech in speeches), audex_jax.Timing())
    steps = sum(len(speech.rows) for speech in speeches)
    audio_seconds = sum(speech.seconds for speech in speeches)
    return BatchSpeed(steps / timing.decode, (timing.total - timing.compile) / audio_seconds)
