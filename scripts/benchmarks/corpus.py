"""How the memory and the time to start and to resume a run depend on the size of its corpus."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from tabulate import tabulate

import audex_jax
from scripts.benchmarks.machine import peak_bytes, run_in_new_process

SIZES = (100_000, 1_000_000)
FRAME_COUNTS = (100, 500)  # 2 to 10 s
STEPS_BEFORE_STOPPING = 3
FOLDER = Path("results/corpus")


class _StopError(Exception):
    """Ends a run at the step that is being measured."""


def measure_scaling() -> None:
    """Prepare a corpus of each size, unless it is there, and print what training on it takes."""
    rows = []
    for size in SIZES:
        corpus = FOLDER / str(size)
        preparation = run_in_new_process(prepare_corpus, corpus, size)
        run = FOLDER / "run"
        for _ in range(2):  # the first fills the cache of compiled programs
            shutil.rmtree(run, ignore_errors=True)
            start = run_in_new_process(_train, corpus, run, STEPS_BEFORE_STOPPING)
        resume = run_in_new_process(_train, corpus, run, STEPS_BEFORE_STOPPING)
        rows.append((size, *preparation, *start, *resume))
    titles = ("rows", "prepare, CPU s", "peak MB", "start, s", "peak MB", "resume, s", "peak MB")
    print(tabulate(rows, titles, "github", floatfmt=",.1f", intfmt=","))


def prepare_corpus(folder: Path, size: int) -> tuple[float, int]:
    """Prepare rows of random frames from a manifest. Returns its CPU seconds and its peak MB."""
    figures = folder.with_suffix(".json")
    if not figures.exists():
        tts = audex_jax.load(dtype="float32")
        manifest = folder.with_suffix(".jsonl")
        _write_manifest(manifest, size, tts.config.codec.codebook_size or 1)
        shutil.rmtree(folder, ignore_errors=True)
        start = time.process_time()
        audex_jax.prepare(tts, manifest, folder, progress=False)
        figures.write_text(json.dumps([time.process_time() - start, _peak_megabytes()]))
        manifest.unlink()
    seconds, megabytes = json.loads(figures.read_text())
    return seconds, megabytes


def _write_manifest(path: Path, size: int, codebook_size: int) -> None:
    rng = np.random.default_rng(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for number in range(size):
            frames = rng.integers(codebook_size, size=rng.integers(*FRAME_COUNTS))
            row = {"text": f"This sentence has the number {number}.", "frames": frames.tolist()}
            file.write(json.dumps(row) + "\n")


def _train(corpus: Path, run: Path, last_step: int) -> tuple[float, int]:
    """Train to `last_step`. Returns the seconds until the first new step, and the peak MB."""
    tts = audex_jax.load(dtype="float32")
    step_times = []

    def note(step: int, metrics: dict[str, float]) -> None:
        if "loss" in metrics:
            step_times.append(time.perf_counter())
            if step == last_step:
                raise _StopError

    start = time.perf_counter()
    with suppress(_StopError):
        audex_jax.finetune(
            tts, corpus, run, save_every=2, validation=0, callback=note, progress=False
        )
    return step_times[0] - start, _peak_megabytes()


def _peak_megabytes() -> int:
    return round(peak_bytes() / 1e6)
