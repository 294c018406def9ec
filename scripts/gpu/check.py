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
from more_itertools import map_reduce
from tabulate import tabulate

from audex_jax.backend.hardware import cpu_fallback, usable_cores
from audex_jax.cli import running
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.errors import InputError
from audex_jax.common.files import write_whole
from scripts.benchmarks.machine import measure_bandwidth, run_in_new_process
from scripts.benchmarks.published import REFERENCE

ROOT = Path(__file__).parents[2]
MODELS = ("audex-30b", "higgs-4b", "outetts-1b", "drama-3", "ming-16.8b")
FINAL_OUTCOMES = ("passed", "failed", "skipped")  # a part that has not ended is `left`
SKIPPED_STATUS = 3  # of this command and of conformance: nothing failed, but not all could run
# Lines of the parts' logs.
FAILED_KERNEL = re.compile(r"^ +\S+ +(failed|unchecked):", re.MULTILINE)
UNUSED_KERNELS = re.compile(r"^GPU kernels +(not in use: .*)", re.MULTILINE)
SPEED_ROWS = re.compile(r"^\[\{.*", re.MULTILINE)


class CheckPart(NamedTuple):
    """One process of the check. The name of its log says how it ended, so a run can resume."""

    name: str
    arguments: tuple[str, ...]  # of Python

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    def log(self, folder: Path, outcome: str) -> Path:
        """The file that holds its output after this outcome."""
        return folder / f"{self.name.replace('/', '-')}.{outcome}.txt"

    def outcome(self, folder: Path) -> str:
        for outcome in FINAL_OUTCOMES:
            if self.log(folder, outcome).exists():
                return outcome
        return "left"


def all_parts(layers: int | None) -> list[CheckPart]:
    """The kernels' check, each reference case, and each model's speed."""
    parts = [CheckPart("kernels", ("-c", "from audex_jax.cli import main; main()", "doctor"))]
    conformance = (str(ROOT / "tests" / "tools" / "conformance.py"), "--standard-cases")
    for case in sorted(file.parent for file in REFERENCE.glob("*/*/case.json")):
        name = f"conformance/{case.parent.name}/{case.name}"
        parts.append(CheckPart(name, (*conformance, str(case))))
    for model in MODELS:
        arguments = ("-m", "scripts.gpu.speed", model, str(layers or 0))
        parts.append(CheckPart(f"speed/{model}", arguments))
    return parts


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
    deadline = time.monotonic() + 60 * minutes
    parts = all_parts(layers)
    selected = _select_parts(parts, names)
    heading = _describe_device(allow_cpu)
    click.echo(heading)
    folder = Path(out).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if again:
        for part in selected:
            part.log(folder, "passed").unlink(missing_ok=True)
    _run_parts([part for part in selected if part.outcome(folder) != "passed"], folder, deadline)

    report = f"{heading}\n\n{_format_report(parts, folder)}\n"
    write_whole(folder / "report.md", report)
    click.echo(f"\n{report}\nThis is in {folder / 'report.md'}, beside each part's log.")
    outcomes = {part.outcome(folder) for part in selected}
    if outcomes & {"failed", "left"}:
        return 1
    return SKIPPED_STATUS if "skipped" in outcomes else 0


def _select_parts(parts: list[CheckPart], prefixes: tuple[str, ...]) -> list[CheckPart]:
    """The parts whose names start with one of `prefixes`, or all if there is none."""
    if not prefixes:
        return parts
    for prefix in prefixes:
        if not any(part.name.startswith(prefix) for part in parts):
            known = ", ".join(part.name for part in parts)
            raise InputError(f"there is no part {prefix!r}; there are {known}")
    return [part for part in parts if part.name.startswith(prefixes)]


def _describe_device(allow_cpu: bool) -> str:
    """The report's first line. A machine without a GPU is refused, unless `allow_cpu`."""
    # Other processes ask JAX, since this one must leave the card's memory to the parts.
    device, bandwidth = run_in_new_process(measure_bandwidth)
    if "CPU" in device and not allow_cpu:
        reason = run_in_new_process(cpu_fallback)
        raise InputError(reason or "JAX finds no GPU; --allow-cpu rehearses without")
    return f"Device: {device}, whose memory reads at {bandwidth / 1e9:,.0f} GB/s"


def _run_parts(parts: list[CheckPart], folder: Path, deadline: float) -> None:
    """Run the parts, a kind at a time. What is timed has the card to itself."""
    for kind, parts_of_kind in map_reduce(parts, lambda part: part.kind).items():
        workers = max(usable_cores() // 2, 1) if kind == "conformance" else 1
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda part: _run_part(part, folder, deadline), parts_of_kind))


def _run_part(part: CheckPart, folder: Path, deadline: float) -> None:
    start = time.monotonic()
    if start >= deadline:
        return
    for outcome in FINAL_OUTCOMES:
        part.log(folder, outcome).unlink(missing_ok=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    if part.kind == "conformance":  # several share the card
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, "-u", *part.arguments]
    log = part.log(folder, "left")
    with log.open("w") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        status = child.wait(deadline - start)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
    else:
        outcome = _classify_exit(part, status, _read_log(log))
        log.rename(part.log(folder, outcome))
    click.echo(f"{part.name}: {part.outcome(folder)} after {time.monotonic() - start:.0f} s")


def _classify_exit(part: CheckPart, status: int, output: str) -> str:
    """The outcome of a part that ran to its end."""
    lacked_library = part.kind == "conformance" and status == SKIPPED_STATUS
    if lacked_library or UNUSED_KERNELS.search(output):
        return "skipped"
    if status or FAILED_KERNEL.search(output):
        return "failed"
    return "passed"


def _format_report(parts: Sequence[CheckPart], folder: Path) -> str:
    """In Markdown: the speeds, each part's outcome, and the doctor's whole output."""
    speed_rows, outcome_rows, listings = [], [], []
    for part in parts:
        outcome = part.outcome(folder)
        output = "" if outcome == "left" else _read_log(part.log(folder, outcome))
        if part.kind == "kernels" and output:
            listings.append(f"```\n{output}```")
            unused = UNUSED_KERNELS.search(output)
            note = unused[1] if unused else f"{output.count(' faster: ')} are faster than XLA"
        elif part.kind == "speed" and outcome == "passed":
            speed_rows += json.loads(SPEED_ROWS.findall(output)[-1])
            note = ""
        else:
            note = output.strip().rpartition("\n")[2]  # the last line
        outcome_rows.append((part.name, outcome, note[:100]))
    sections = [
        tabulate(speed_rows, "keys", "github", floatfmt=".3g"),
        tabulate(outcome_rows, ("part", "outcome", ""), "github"),
        *listings,
    ]
    return "\n\n".join(section for section in sections if section)


def _read_log(log: Path) -> str:
    return log.read_text(errors="replace")


if __name__ == "__main__":
    running.run(gpu_check, "gpu_check")
