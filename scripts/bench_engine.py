"""Measure the figures of `docs/performance.md`. Run it on an idle machine.

python -m scripts.bench_engine [speak] [command] [grid] [grid_float32] [voice] [stream] [host]
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import audex_jax
import eval
from audex_jax.api.loading import load_pipeline
from audex_jax.checkpoint.loading.weight_form import WeightForm
from eval.sets import select
from scripts.benchmarks.published import RandomTensors, published_family, with_num_layers

TESTS = Path(__file__).parents[1] / "tests"
SENTENCES = [sentence.text for sentence in select("en-24").sentences]
REPEATS, HIGGS_LAYERS = 3, 4


def seconds(work: Callable[[], Any], repeats: int = REPEATS) -> float:
    """The median time of `work`, after one run that compiles."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def speak() -> None:
    """`audex-nano`, guided, one sentence at a time."""
    tts = audex_jax.load()

    def all_sentences() -> float:
        return sum(tts.speak(text, cfg_scale=1.5).seconds for text in SENTENCES)

    print(f"speak: {all_sentences() / seconds(all_sentences):.1f} times real time")
    first = seconds(lambda: next(tts.stream(SENTENCES[0], cfg_scale=1.5)), repeats=9)
    print(f"speak: first audio after {1000 * first:.0f} ms")


def command() -> None:
    """A whole `audex-jax speak`, with its programs in the cache and a new sentence each time."""
    texts = iter(SENTENCES)
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "audex_jax", "speak", "-o", f"{folder}/out.wav"]
        taken = seconds(
            lambda: subprocess.run([*line, next(texts)], check=True, capture_output=True)
        )
    print(f"command: {taken:.1f} s")


def grid(dtype: str = "auto") -> None:
    """A 3 x 3 grid on en-24, in one batch and one call at a time."""
    cells = itertools.product((1.0, 1.5, 2.0), (0.05, 0.1, 0.5), SENTENCES)
    requests: list[dict[str, Any]] = [
        {"cfg_scale": c, "temperature": t, "text": x} for c, t, x in cells
    ]
    tts = audex_jax.load(dtype=dtype)
    tts.speak_many(requests)
    tts.speak(**requests[0])
    tts.speak(**requests[-1])

    # The batch is timed between the thirds of the other run, so that both see the same machine.
    apart, together, alone = 0.0, [], []
    for third in np.array_split(np.arange(len(requests)), 3):
        start = time.perf_counter()
        alone += [tts.speak(**requests[index]) for index in third]
        apart += (middle := time.perf_counter()) - start
        if len(alone) < len(requests):
            batched = tts.speak_many(requests)
            together.append(time.perf_counter() - middle)
    equal = sum(np.array_equal(a.frames, b.frames) for a, b in zip(batched, alone, strict=True))
    mean = statistics.mean(together)
    print(f"grid, {tts.dtype}: {mean:.1f} s against {apart:.1f} s, {apart / mean:.2f} times faster")
    print(f"grid, {tts.dtype}: the same frames in {equal} of {len(requests)}")


def grid_float32() -> None:
    grid("float32")


def voice() -> None:
    """Higgs at its published widths, with fewer layers and random weights."""
    with tempfile.TemporaryDirectory() as folder:
        family = with_num_layers(published_family("higgs-4b", Path(folder)), HIGGS_LAYERS)
    lm, codec = ((own, RandomTensors(own)) for own in map(family.network, ("lm", "codec")))
    tts = audex_jax.TTS(load_pipeline(family, lm, codec, WeightForm("bfloat16")))

    def prefill(text: str, seed: int) -> float:
        ten_seconds = np.random.default_rng(seed).integers(1024, size=(250, 8))
        speech = tts.speak(text, ref_frames=ten_seconds, ref_text=SENTENCES[-1], max_steps=8)
        return speech.timing.prefill

    pairs = [(prefill(SENTENCES[n], n), prefill(SENTENCES[n + 1], n)) for n in range(6)]
    new, repeated = np.median(pairs[1:], axis=0)
    print(f"voice: {new:.3f} s new, {repeated:.3f} s repeated, {new / repeated:.1f} times faster")


def stream() -> None:
    """Ten times the text, on `audex-nano` and on the other families' small reference cases."""

    def ratio(tts: audex_jax.TTS, **options: Any) -> float:
        text = " ".join(SENTENCES[: tts.config.piece_chars // 25])
        short = seconds(lambda: list(tts.stream(text, **options)))
        start = time.perf_counter()  # the short runs have compiled all that this one needs
        list(tts.stream(" ".join([text] * 10), **options))
        return (time.perf_counter() - start) / short

    print(f"stream, audex-nano: {ratio(audex_jax.load()):.1f} times as long")
    for case, steps in (("outetts/llama", 400), ("higgs/tiny", 40)):
        with tempfile.TemporaryDirectory() as folder:
            write = [
                sys.executable,
                str(TESTS / "tools/materialize.py"),
                str(TESTS / "reference" / case),
            ]
            subprocess.run([*write, folder], check=True, capture_output=True)
            codec = Path(folder, "codec")
            tts = audex_jax.load(Path(folder, "model"), codec=codec if codec.exists() else None)
        print(f"stream, {case}: {ratio(tts, min_steps=steps, max_steps=steps):.1f} times as long")


def host() -> None:
    """A sweep of very short takes with a judge that does nothing, so the host's share shows."""
    tts = audex_jax.load()
    grid = {"cfg_scale": [1.0, 1.5], "temperature": [0.1, 0.5, 1.0]}
    options: dict[str, Any] = {"seeds": 4, "min_steps": 6, "max_steps": 6}

    def milliseconds_a_take() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            start, thread_start = time.perf_counter(), time.thread_time()
            results = eval.run(tts, "en-24", grid=grid, judge=_deaf_judge, out=folder, **options)
            wall, thread = time.perf_counter() - start, time.thread_time() - thread_start
        takes = len(results.runs) * len(SENTENCES)
        return 1000 * wall / takes, 1000 * thread / takes

    _, *runs = (milliseconds_a_take() for _ in range(REPEATS + 1))  # the first one compiles
    wall, thread = np.median(runs, axis=0)
    print(f"host: {wall:.1f} ms a take, of which the main thread works {thread:.1f} ms")


def _deaf_judge(*_: Any) -> str:
    return "Yes."


def main() -> None:
    benchmarks: dict[str, Callable[[], None]] = {
        run.__name__: run for run in (speak, command, grid, grid_float32, voice, stream, host)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; all by default")
    names = parser.parse_args().names
    if unknown := set(names) - set(benchmarks):
        parser.error(f"unknown benchmark {min(unknown)}")
    for name in names or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
