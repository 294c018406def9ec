"""Measure the figures of `docs/performance.md`. Run it from a clone, on an idle machine."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

if not __package__:  # run as a file rather than with -m
    sys.path[0] = str(Path(__file__).parents[1])

from audex_jax.cli import flags, running
from audex_jax.cli.sections import flag_in, sectioned_command
from scripts.benchmarks import (
    corpus,
    decoding,
    engine,
    posttraining,
    precision,
    quantization,
    rounding,
    serving,
    speech,
)
from scripts.benchmarks.machine import measure_bandwidth, run_in_new_process

BACKBONES = ("smollm2", "hybrid")
FAMILIES = ("audex-30b", "outetts-0.6b", "higgs-4b", "ming-16.8b", "drama-3")
ENGINE_BENCHMARKS: dict[str, Callable[[], None]] = {
    "speak": engine.time_speak,
    "command": engine.time_command,
    "grid": engine.time_grid,
    "grid_float32": engine.time_grid_in_float32,
    "voice": engine.time_repeated_voice,
    "stream": engine.time_long_stream,
    "host": engine.time_host,
}
# These take no flag, and each prints its results.
BENCHMARKS: dict[str, Callable[[], None]] = {
    **ENGINE_BENCHMARKS,
    "quantization": quantization.compare_formats,
    "rounding": rounding.compare_types,
    "precision": precision.compare_loss_curves,
    "serving": serving.run_load_test,
    "corpus": corpus.measure_scaling,
    "grpo": posttraining.evaluate_grpo,
}

model_flag = flag_in("Speech models")


@sectioned_command
@click.argument("names", nargs=-1)
@click.option(
    "--repeats",
    type=click.IntRange(1, 20),
    default=3,
    help="Runs of a speech model or a backbone. Figures are their medians.",
)
@model_flag("--real", is_flag=True, help="Download an alias's weights, in place of random ones.")
@model_flag("--layers", type=click.IntRange(1), help="Of the backbone. [default: all that fit]")
@model_flag("--seconds", type=click.FloatRange(0.5), default=2.0, help="Of audio in each request.")
@model_flag("--dtype", type=click.Choice(("bfloat16", "float32")), default="bfloat16")
@model_flag("--quantize", type=click.Choice(("int8", "int4")))
@model_flag("--mesh", callback=flags.parse_mesh, metavar="data=N,model=N")
@model_flag("--kernels", type=click.Choice(("auto", "off")), default="auto")
def bench(names: tuple[str, ...], repeats: int, seconds: float, **model_flags: Any) -> None:
    """Benchmark each of NAMES, or by default both backbones and all five families.

    \b
    Speech models:
      ALIAS         One such as audex-30b, at its published sizes with random weights.
      FOLDER, ID    A checkpoint on disk or on the hub.

    \b
    Backbones, beside transformers and llama.cpp:
      smollm2       SmolLM2-135M-Instruct.
      hybrid        Five layers at Audex 30B's widths.

    \b
    The engine:
      speak         audex-nano, one sentence at a time, and its first audio.
      command       A whole `audex-jax speak`.
      grid          A 3 x 3 grid of settings, batched against one call at a time.
      grid_float32  The same in float32.
      voice         The prefill of a repeated voice against a new one.
      stream        A stream of ten times the text.
      host          The host's share of a take in a sweep.
      engine        All seven.

    \b
    Others:
      quantization  What int8 and int4 cost.
      rounding      What survives of a LoRA that is merged into each type.
      precision     Loss curves in mixed precision and in float32.
      serving       A server that it starts, under load.
      corpus        Preparing, starting and resuming, with 100,000 and 1,000,000 rows.
      grpo          audex-nano's CER before and after post-training.
    """
    device, bandwidth = run_in_new_process(measure_bandwidth)
    print(f"{device}: memory reads at {bandwidth / 1e9:.1f} GB/s\n", flush=True)
    settings = speech.ModelSettings(**model_flags)
    rows = []
    for name in _expand_names(names):
        if name in BENCHMARKS:
            run_in_new_process(BENCHMARKS[name])
        elif name in BACKBONES:
            decoding.compare_engines(name, repeats)
        else:
            row = run_in_new_process(speech.measure, name, settings, seconds, repeats, bandwidth)
            rows.append(row)
    if rows:
        print(tabulate(rows, "keys", "github", floatfmt=".3g"))


def _expand_names(names: tuple[str, ...]) -> Iterator[str]:
    """The benchmarks that NAMES stand for."""
    for name in names or (*BACKBONES, *FAMILIES):
        if name == "engine":
            yield from ENGINE_BENCHMARKS
        else:
            yield name


if __name__ == "__main__":
    running.run(bench, "bench")
