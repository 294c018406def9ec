"""What the engine's design gains: batching, prefix caching, streaming, and little host work."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import audex_jax
import eval
from scripts.benchmarks.machine import time_call
from scripts.benchmarks.published import REFERENCE, published_family
from scripts.benchmarks.speech import ModelSettings, load_random_model
from scripts.benchmarks.stopwatch import TEXTS, median_first_audio, median_seconds

MATERIALIZE = REFERENCE.parent / "tools" / "materialize.py"
REPEATS = 3
HIGGS_LAYERS = 4


def time_speak() -> None:
    """Time `audex-nano`, guided, one sentence at a time."""
    tts = audex_jax.load()

    def speak_all() -> float:
        return sum(tts.speak(text, cfg_scale=1.5).seconds for text in TEXTS)

    audio_seconds = speak_all()
    print(f"speak: {audio_seconds / median_seconds(speak_all, REPEATS):.1f} times real time")
    wait = median_first_audio(tts, [TEXTS[0]] * 10, cfg_scale=1.5)
    print(f"speak: first audio after {1000 * wait:.0f} ms")


def time_command() -> None:
    """Time a whole `audex-jax speak` of a new sentence, with its programs in the cache."""
    texts = iter(TEXTS)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "audex_jax", "speak", "-o", f"{folder}/out.wav"]

        def speak_next() -> None:
            subprocess.run([*command, next(texts)], check=True, capture_output=True)

        print(f"command: {median_seconds(speak_next, REPEATS):.1f} s")


def time_grid(dtype: str = "auto") -> None:
    """Time a 3 x 3 grid on en-24, in one batch and one call at a time."""
    cells = itertools.product((1.0, 1.5, 2.0), (0.05, 0.1, 0.5), TEXTS)
    requests: list[dict[str, Any]] = [
        {"cfg_scale": cfg_scale, "temperature": temperature, "text": text}
        for cfg_scale, temperature, text in cells
    ]
    tts = audex_jax.load(dtype=dtype)
    # These compile the batch's programs, and a lone request's without guidance and with it.
    tts.speak_many(requests)
    tts.speak(**requests[0])
    tts.speak(**requests[-1])

    # The batch is timed between the thirds of the serial run, so that both see the same machine.
    serial = []
    serial_seconds = 0.0
    batch_times = []
    for third in np.array_split(np.arange(len(requests)), 3):
        start = time.perf_counter()
        serial += [tts.speak(**requests[index]) for index in third]
        serial_seconds += time.perf_counter() - start
        if len(serial) < len(requests):
            start = time.perf_counter()
            batched = tts.speak_many(requests)
            batch_times.append(time.perf_counter() - start)

    batch_seconds = statistics.mean(batch_times)
    print(
        f"grid, {tts.dtype}: {batch_seconds:.1f} s against {serial_seconds:.1f} s, "
        f"{serial_seconds / batch_seconds:.2f} times faster"
    )
    equal = sum(np.array_equal(a.frames, b.frames) for a, b in zip(batched, serial, strict=True))
    print(f"grid, {tts.dtype}: the same frames in {equal} of {len(requests)}")


def time_grid_in_float32() -> None:
    time_grid("float32")


def time_repeated_voice() -> None:
    """Time the prefill of a new voice and of a repeated one, on Higgs at its published widths."""
    with tempfile.TemporaryDirectory() as folder:
        family = published_family("higgs-4b", Path(folder))
        tts = audex_jax.TTS(load_random_model(family, ModelSettings(layers=HIGGS_LAYERS)))

    def prefill_seconds(text: str, ref_frames: np.ndarray) -> float:
        speech = tts.speak(text, ref_frames=ref_frames, ref_text=TEXTS[-1], max_steps=8)
        return speech.timing.prefill

    new_times, repeated_times = [], []
    for index in range(6):
        ten_seconds = np.random.default_rng(index).integers(1024, size=(250, 8))
        new_times.append(prefill_seconds(TEXTS[index], ten_seconds))
        repeated_times.append(prefill_seconds(TEXTS[index + 1], ten_seconds))
    new = statistics.median(new_times[1:])  # the first voice compiles
    repeated = statistics.median(repeated_times[1:])
    print(f"voice: {new:.3f} s new, {repeated:.3f} s repeated, {new / repeated:.1f} times faster")


def time_long_stream() -> None:
    """Time a stream of ten times the text, on `audex-nano` and on two small reference cases."""
    print(f"stream, audex-nano: {_long_stream_ratio(audex_jax.load()):.1f} times as long")
    for case, steps in (("outetts/llama", 400), ("higgs/tiny", 40)):
        ratio = _long_stream_ratio(_load_reference_case(case), min_steps=steps, max_steps=steps)
        print(f"stream, {case}: {ratio:.1f} times as long")


def _long_stream_ratio(tts: audex_jax.TTS, **options: Any) -> float:
    """The time to stream a text ten times over, divided by the time to stream it once."""
    short_text = " ".join(TEXTS[: tts.config.piece_chars // 25])
    long_text = " ".join([short_text] * 10)
    short_seconds = median_seconds(lambda: list(tts.stream(short_text, **options)), REPEATS)
    # The short runs have compiled all that this one needs.
    long_seconds = time_call(lambda: list(tts.stream(long_text, **options)))
    return long_seconds / short_seconds


def _load_reference_case(case: str) -> audex_jax.TTS:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(MATERIALIZE), str(REFERENCE / case), folder]
        subprocess.run(command, check=True, capture_output=True)
        codec = Path(folder, "codec")
        return audex_jax.load(Path(folder, "model"), codec=codec if codec.exists() else None)


def time_host() -> None:
    """Time a sweep of very short takes with a judge that does nothing, to show the host's share."""
    tts = audex_jax.load()
    grid = {"cfg_scale": [1.0, 1.5], "temperature": [0.1, 0.5, 1.0]}
    options: dict[str, Any] = {"seeds": 4, "min_steps": 6, "max_steps": 6}

    def milliseconds_per_take() -> tuple[float, float]:
        """The time by the clock, and the time that the main thread works."""
        with tempfile.TemporaryDirectory() as folder:
            wall_start = time.perf_counter()
            thread_start = time.thread_time()
            results = eval.run(tts, "en-24", grid=grid, judge=_stub_judge, out=folder, **options)
            wall_seconds = time.perf_counter() - wall_start
            thread_seconds = time.thread_time() - thread_start
        takes = len(results.runs) * len(TEXTS)
        return 1000 * wall_seconds / takes, 1000 * thread_seconds / takes

    milliseconds_per_take()  # this one compiles
    wall, thread = np.median([milliseconds_per_take() for _ in range(REPEATS)], axis=0)
    print(f"host: {wall:.1f} ms a take, of which the main thread works {thread:.1f} ms")


def _stub_judge(*_: Any) -> str:
    return "Yes."
