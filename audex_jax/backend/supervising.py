"""Running the check in a child process, since a kernel that crashes or hangs takes that with it."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from audex_jax.backend.cases import Case

CHECKER = (sys.executable, "-m", "audex_jax.backend.checking")
TIME_LIMIT = 180  # seconds to lower, to compile or to run one case
FULL_CARD = re.compile(r"out.of.memory|failed to allocate", re.IGNORECASE)


class Result(NamedTuple):
    """Of one case."""

    error: float = 0.0  # as a share of its tolerance
    fallback_seconds: float = 0.0
    kernel_seconds: float = 0.0
    fault: str = ""  # why it has no figures
    is_certain: bool = True  # not if the fault may be the machine's


def results_of(device: Any, cases: Sequence[Case]) -> Iterator[tuple[Case, Result]]:
    """A kernel that ends its process is at fault in all its cases, and a new one takes the rest."""
    waiting = sorted(cases, key=_order)
    while waiting:
        has_started = False
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with _checker(device, waiting, errors) as child:
                for line in child.stdout or ():
                    has_started |= line.strip() == "ready"
                    if line.startswith("measured "):
                        yield waiting.pop(0), Result(*json.loads(line.partition(" ")[2]))
            errors.seek(0)
            ending = _ending(errors.read().splitlines(), child.returncode)
        if not has_started:
            yield from ((case, ending._replace(is_certain=False)) for case in waiting)
            return
        at_fault = [case for case in waiting if case.call.variant == waiting[0].call.variant]
        yield from ((case, ending) for case in at_fault)
        waiting = waiting[len(at_fault) :]


def _order(case: Case) -> tuple[str, str]:
    """By kernel, and then so that cases that share their experts follow each other."""
    return case.call.variant, repr(case.shapes.get("experts"))


@contextmanager
def _checker(device: Any, cases: list[Case], errors: IO[str]) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_TRACEBACK_FILTERING": "off",
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "cases.pickle"
        file.write_bytes(pickle.dumps(cases))
        command = [*CHECKER, device.platform, str(device.local_hardware_id), str(TIME_LIMIT), file]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=environment, errors="replace"
        ) as child:
            # In case the child's watchdog fails. As a daemon it cannot hold up an exit.
            watchdog = threading.Timer(TIME_LIMIT * (2 + len(cases)), child.kill)
            watchdog.daemon = True
            watchdog.start()
            try:
                yield child
                child.wait()
            finally:
                watchdog.cancel()
                child.kill()


def _ending(errors: list[str], status: int) -> Result:
    """Why the process ended. A slow or full machine, or a user's signal, is no kernel's fault."""
    if any(line.startswith("Timeout (") for line in errors):
        return Result(fault=f"it took over {TIME_LIMIT} s", is_certain=False)
    raised = [line for line in errors if "Error" in line.partition(":")[0] and line[0] != " "]
    if raised:
        is_full = raised[-1].startswith("MemoryError") or FULL_CARD.search(raised[-1])
        return Result(fault=raised[-1][:200], is_certain=not is_full)
    was_stopped = -status in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
    return Result(fault=f"its process ended with status {status}", is_certain=not was_stopped)
