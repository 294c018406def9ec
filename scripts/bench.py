"""Measure the figures of `docs/performance.md`. Run it from a clone, on an idle machine."""

import sys
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

if not __package__:  # run as a file rather than with -m
    sys.path[0] = str(Path(__file__).parents[1])

from audex_jax.cli import flags, running
from audex_jax.cli.sections import sectioned_command
from scripts.benchmarks import decoding, posttraining, quantization, serving, speech
from scripts.benchmarks.machine import apart, bandwidth

BACKBONES = ("smollm2", "hybrid")
USUAL = (*BACKBONES, "audex-30b", "outetts-0.6b", "higgs-4b", "ming-16.8b", "drama-3")


@sectioned_command
@click.argument("names", nargs=-1)
@click.option("--real", is_flag=True, help="Download an alias's weights, in place of random ones.")
@click.option("--layers", type=click.IntRange(1), help="Of the backbone. [default: all that fit]")
@click.option(
    "--seconds", type=click.FloatRange(0.5), default=2.0, help="Of audio in each request."
)
@click.option("--repeats", type=click.IntRange(1, 20), default=3, help="Figures are their medians.")
@click.option("--dtype", type=click.Choice(("bfloat16", "float32")), default="bfloat16")
@click.option("--quantize", type=click.Choice(("int8", "int4")))
@click.option("--mesh", callback=flags.parse_mesh, metavar="data=N,model=N")
@click.option("--kernels", type=click.Choice(("auto", "off")), default="auto")
def bench(names: tuple[str, ...], **options: Any) -> None:
    """Benchmark each of NAMES, or by default both backbones and all five families.

    An alias such as audex-30b is built at its published sizes with random weights, and a folder or
    hub id is loaded. `smollm2` and `hybrid` time a backbone beside transformers and llama.cpp.
    `quantization` measures what int8 and int4 cost, and `serving` loads a server of its own.
    `grpo` post-trains audex-nano, and measures its CER before and after.
    """
    device, most = apart(bandwidth)
    print(f"{device}: memory reads at {most / 1e9:.1f} GB/s\n")
    rows = []
    for name in names or USUAL:
        if name in BACKBONES:
            decoding.compare(name, options["repeats"])
        elif name == "quantization":
            apart(quantization.compare)
        elif name == "grpo":
            apart(posttraining.compare)
        elif name == "serving":
            serving.soak()
        else:
            row = apart(speech.measure, name, options)
            rows.append(row | {"bandwidth": f"{row['bandwidth'] / most:.0%}"})
    if rows:
        print(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    running.run(bench, "bench")
