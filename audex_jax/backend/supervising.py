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
OUT_OF_MEMORY = re.compile(r"out.of.memory|failed to allocate", re.IGNORECASE)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)


class CaseResult(NamedTuple):
    """What checking one case found. It is cached as a list, in the order of these fields."""

    error: float = 0.0  # as a share of its tolerance
    fallback_seconds: float = 0.0
    kernel_seconds: float = 0.0
    fault: str = ""  # why nothing was measured
    is_certain: bool = True  # False if the fault may be the machine's


def check_cases(device: Any, cases: Sequence[Case]) -> Iterator[tuple[Case, CaseResult]]:
    """Check the cases in a child process, and yield each with its result.

    A kernel that ends its process is at fault in all its remaining cases, and a new process takes
    the other kernels.
    """
    waiting = sorted(cases, key=_checking_order)
    while waiting:
        has_started = False
        with tempfile.TemporaryFile("w+", errors="replace") as stderr:
            with _start_checker(device, waiting, stderr) as child:
                for line in child.stdout or ():
                    if line.strip() == "ready":
                        has_started = True
                    elif line.startswith("measured "):
                        measurement = json.loads(line.removeprefix("measured "))
                        yield waiting.pop(0), CaseResult(*measurement)
            stderr.seek(0)
            failure = _explain_exit(stderr.read().splitlines(), child.returncode)
        if not has_started:
            for case in waiting:
                yield case, failure._replace(is_certain=False)
            return
        at_fault = [case for case in waiting if case.call.variant == waiting[0].call.variant]
        for case in at_fault:
            yield case, failure
        waiting = waiting[len(at_fault) :]


def _checking_order(case: Case) -> tuple[str, str]:
    """A key that sorts by kernel, and then puts cases that share their experts side by side."""
    return case.call.variant, repr(case.shapes.get("experts"))


@contextmanager
def _start_checker(
    device: Any, cases: list[Case], stderr: IO[str]
) -> Iterator[subprocess.Popen[str]]:
    """A child process that checks the cases. It does not outlive the context."""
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
            command, stdout=subprocess.PIPE, stderr=stderr, env=environment, errors="replace"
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


def _explain_exit(stderr: list[str], status: int) -> CaseResult:
    """Why the process ended. A slow or full machine, or a user's signal, is no kernel's fault."""
    if any(line.startswith("Timeout (") for line in stderr):
        return CaseResult(fault=f"it took over {TIME_LIMIT} s", is_certain=False)
    exceptions = [line for line in stderr if _names_exception(line)]
    if exceptions:
        last = exceptions[-1]
        is_out_of_memory = last.startswith("MemoryError") or OUT_OF_MEMORY.search(last)
        return CaseResult(fault=last[:200], is_certain=not is_out_of_memory)
    was_stopped = -status in STOP_SIGNALS
    return CaseResult(fault=f"its process ended with status {status}", is_certain=not was_stopped)


def _names_exception(line: str) -> bool:
    """Whether a line is like the last of a traceback, `SomeError: message`."""
    return not line.startswith(" ") and "Error" in line.partition(":")[0]
