"""All that needs a card: the kernels' checks, conformance, and speed with kernels and without."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
from tabulate import tabulate

from audex_jax.backend.hardware import cpu_fallback
from audex_jax.cli import running
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.errors import InputError
from audex_jax.common.files import write_whole
from scripts.benchmarks.machine import apart, bandwidth, cores
from scripts.benchmarks.published import REFERENCE

ROOT = Path(__file__).parents[2]
MODELS = ("audex-30b", "higgs-4b", "outetts-1b", "drama-3", "ming-16.8b")
FAILED_KERNEL = re.compile(r"^ +\S+ +(failed|unchecked):", re.MULTILINE)
ENDINGS = ("passed", "failed", "skipped")
SKIPPED_STATUS = 3  # of this command and of conformance: nothing failed, but not all could run
UNUSED_KERNELS = re.compile(r"^GPU kernels +(not in use: .*)", re.MULTILINE)


class CheckPart(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # of Python

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    def log(self, folder: Path, outcome: str) -> Path:
        return folder / f"{self.name.replace('/', '-')}.{outcome}.txt"

    def outcome(self, folder: Path) -> str:
        return next((ending for ending in ENDINGS if self.log(folder, ending).exists()), "left")


def all_parts(layers: int | None) -> list[CheckPart]:
    conformance = (str(ROOT / "tests" / "tools" / "conformance.py"), "--standard-cases")
    cases = sorted(file.parent for file in REFERENCE.glob("*/*/case.json"))
    return [
        CheckPart("kernels", ("-c", "from audex_jax.cli import main; main()", "doctor")),
        *(
            CheckPart(f"conformance/{c.parent.name}/{c.name}", (*conformance, str(c)))
            for c in cases
        ),
        *(
            CheckPart(f"speed/{m}", ("-m", "scripts.gpu.speed", m, str(layers or 0)))
            for m in MODELS
        ),
    ]


@sectioned_command
@click.argument("names", nargs=-1)
@click.option("--out", default="results/gpu", metavar="DIR", help="For the logs and report.md.")
@click.option("--minutes", type=click.FloatRange(0), default=9.5, help="Stop after so long.")
@click.option("--again", is_flag=True, help="Also run the parts that have passed.")
@click.option("--layers", type=click.IntRange(1), help="Of each backbone. [default: all that fit]")
@click.option("--allow-cpu", is_flag=True, help="Rehearse on a machine that has no card.")
def gpu_check(
    names: tuple[str, ...], out: str, minutes: float, again: bool, layers: int, allow_cpu: bool
) -> int:
    """Check and time everything on this machine's GPU, and write a report.

    NAMES narrow the run to parts such as kernels, conformance/ming or speed/higgs-4b. Run it again
    to go on with the parts that failed, lacked a library or had no time. The status is 0 once all
    have passed, and 3 if the rest have passed but some were skipped.
    """
    deadline, parts = time.monotonic() + 60 * minutes, all_parts(layers)
    if unknown := [name for name in names if not any(p.name.startswith(name) for p in parts)]:
        known = ", ".join(part.name for part in parts)
        raise InputError(f"there is no part {unknown[0]!r}; there are {known}")
    device, rate = apart(bandwidth)  # this process must leave the card's memory to the parts
    if "CPU" in device and not allow_cpu:
        raise InputError(apart(cpu_fallback) or "JAX finds no GPU; --allow-cpu rehearses without")
    heading = f"Device: {device}, whose memory reads at {rate / 1e9:,.0f} GB/s"
    click.echo(heading)
    (folder := Path(out).expanduser()).mkdir(parents=True, exist_ok=True)
    chosen = [part for part in parts if part.name.startswith(names or "")]
    if again:
        for part in chosen:
            part.log(folder, "passed").unlink(missing_ok=True)
    for kind in dict.fromkeys(part.kind for part in chosen):
        due = [part for part in chosen if part.kind == kind and part.outcome(folder) != "passed"]
        # What is timed has the card to itself.
        with ThreadPoolExecutor(max(cores() // 2, 1) if kind == "conformance" else 1) as pool:
            list(pool.map(lambda part: run_part(part, folder, deadline), due))
    write_whole(folder / "report.md", text := f"{heading}\n\n{report(parts, folder)}\n")
    click.echo(f"\n{text}\nThis is in {folder / 'report.md'}, beside each part's log.")
    outcomes = {part.outcome(folder) for part in chosen}
    if outcomes & {"failed", "left"}:
        return 1
    return SKIPPED_STATUS if "skipped" in outcomes else 0


def run_part(part: CheckPart, folder: Path, deadline: float) -> None:
    start, log = time.monotonic(), part.log(folder, "left")
    if start >= deadline:
        return
    for ending in ENDINGS:
        part.log(folder, ending).unlink(missing_ok=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    if part.kind == "conformance":
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, "-u", *part.arguments]
    with log.open("w") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        status = child.wait(deadline - start)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
    else:
        log.rename(part.log(folder, _ending(part, status, _text(log))))
    click.echo(f"{part.name}: {part.outcome(folder)} after {time.monotonic() - start:.0f} s")


def report(parts: Sequence[CheckPart], folder: Path) -> str:
    outcomes, speeds, sections = [], [], []
    for part in parts:
        outcome = part.outcome(folder)
        text = "" if outcome == "left" else _text(part.log(folder, outcome))
        last = text.strip().rpartition("\n")[2]
        if part.kind == "kernels" and text:
            sections.append(f"```\n{text}```")
            unused = UNUSED_KERNELS.search(text)
            last = unused[1] if unused else f"{text.count(' faster: ')} are faster than XLA"
        elif part.kind == "speed" and outcome == "passed":
            speeds += json.loads(re.findall(r"^\[\{.*", text, re.MULTILINE)[-1])
            last = ""
        outcomes.append((part.name, outcome, last[:100]))
    tables = [
        tabulate(speeds, "keys", "github", floatfmt=".3g"),
        tabulate(outcomes, ("part", "outcome", ""), "github"),
    ]
    return "\n\n".join(filter(None, tables + sections))


def _ending(part: CheckPart, status: int, log: str) -> str:
    if (part.kind == "conformance" and status == SKIPPED_STATUS) or UNUSED_KERNELS.search(log):
        return "skipped"
    return "failed" if status or FAILED_KERNEL.search(log) else "passed"


def _text(log: Path) -> str:
    return log.read_text(errors="replace")


if __name__ == "__main__":
    running.run(gpu_check, "gpu_check")
