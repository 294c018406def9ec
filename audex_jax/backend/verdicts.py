"""Whether each kernel is right and faster on a card: asked of a child process, and kept."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from filelock import FileLock
from tqdm import tqdm

import modeling
from audex_jax.backend.compiled import cache_folder
from audex_jax.backend.hardware import installed
from audex_jax.common.files import write_json
from audex_jax.common.text_files import read_json

CHECKER = (sys.executable, "-m", "audex_jax.backend.checking")
TIME_LIMIT = 180  # seconds for each kernel, most of which go to compiling
SOURCES = (Path(modeling.__file__).parent / "ops", Path(__file__).parent)


class Verdict(NamedTuple):
    # `unchecked` says nothing about the kernel, so it is not kept.
    outcome: Literal["faster", "slower", "failed", "unchecked"]
    detail: str

    def __str__(self) -> str:
        return f"{self.outcome}: {self.detail}"


def verdicts_on(device: Any, names: Sequence[str], *, again: bool = False) -> dict[str, Verdict]:
    """Only kernels that have no verdict yet are checked, unless `again`."""
    with tempfile.TemporaryDirectory() as scratch:
        file = (cache_folder("verdicts") or Path(scratch)) / f"{_digest(device)}.json"
        with FileLock(f"{file}.lock"):  # processes that shared a card would spoil its timings
            kept = read_json(file) if file.exists() else {}
            known = {name: Verdict(*own) for name, own in kept.items()}
            wanted = [name for name in names if again or name not in known]
            title = "Checking the GPU kernels, once for this card"
            found = _checked(device, wanted)
            for name, verdict in tqdm(found, title, len(wanted), leave=False, disable=not wanted):
                known[name] = verdict
                if verdict.outcome != "unchecked":
                    kept[name] = verdict
                    write_json(file, kept)
    return {name: known[name] for name in names}


def _digest(device: Any) -> str:
    digest = hashlib.sha256(f"{device.device_kind} {device.client.platform_version}".encode())
    digest.update(str(installed(("jax", "jaxlib"))).encode())
    for source in sorted(file for folder in SOURCES for file in folder.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _checked(device: Any, names: list[str]) -> Iterator[tuple[str, Verdict]]:
    """A kernel that ends its process is turned down, and a new process takes the rest."""
    waiting = list(names)
    while waiting:
        has_started = False
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with _checker(device, waiting, errors) as child:
                for line in child.stdout or ():
                    has_started |= line.strip() == "ready"
                    if line.startswith("measured "):
                        yield waiting.pop(0), _judged(*json.loads(line.partition(" ")[2]))
            errors.seek(0)
            cause = _cause(errors.read().splitlines(), child.returncode)
        if not has_started:
            yield from ((name, Verdict("unchecked", cause)) for name in waiting)
            return
        if waiting:
            is_crowded = "out of memory" in cause.lower()
            yield waiting.pop(0), Verdict("unchecked" if is_crowded else "failed", cause)


@contextmanager
def _checker(device: Any, names: list[str], errors: IO[str]) -> Iterator[subprocess.Popen[str]]:
    command = [*CHECKER, device.platform, str(device.local_hardware_id), str(TIME_LIMIT), *names]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_TRACEBACK_FILTERING": "off",
    }
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=errors, env=environment, errors="replace"
    ) as child:
        watchdog = threading.Timer(TIME_LIMIT * (2 + len(names)), child.kill)  # should its own fail
        watchdog.start()
        try:
            yield child
            child.wait()
        finally:
            watchdog.cancel()
            child.kill()


def _cause(errors: list[str], status: int) -> str:
    if any(line.startswith("Timeout (") for line in errors):
        return f"it took over {TIME_LIMIT} s"
    raised = [line for line in errors if "Error" in line.partition(":")[0] and line[0] != " "]
    return raised[-1][:200] if raised else f"its process ended with status {status}"


def _judged(error: float, speedup: float) -> Verdict:
    if error > 1:
        return Verdict("failed", f"it is {error:.3g} tolerances from the plain definition")
    return Verdict("faster" if speedup > 1 else "slower", f"{speedup:.2f} times the plain speed")
