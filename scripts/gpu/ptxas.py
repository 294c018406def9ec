"""The registers of our kernels, from what `ptxas` prints while a program is compiled."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from scripts.gpu import hlo

DUMP_VARIABLE = "MOSAIC_GPU_DUMP_PTXAS"
REPORT = re.compile(
    r"Function properties for (\w+)_mosaic_gpu_kernel\s+.*?(\d+) bytes spill stores.*\s+"
    r".*?Used (\d+) registers"
)


class RegisterUsage(NamedTuple):
    registers: int
    spilled_bytes: int


# By a kernel's hash. XLA assembles a kernel once in a process, so later programs print nothing.
_usages: dict[str, RegisterUsage] = {}


def usage_of(op: hlo.HloOp) -> RegisterUsage | None:
    """None if this process has not assembled the kernel."""
    return _usages.get(op.kernel_hash)


def noting_usage(compile_program: Callable[[], Any]) -> Any:
    """Compile a program, and note what its kernels use.

    `ptxas` names a kernel but not its shapes, so each gets the most of those with its name.
    """
    compiled, report = _with_report(compile_program)
    most: dict[str, RegisterUsage] = {}
    for name, spilled, registers in REPORT.findall(report):
        earlier = most.get(name, RegisterUsage(0, 0))
        most[name] = RegisterUsage(
            max(earlier.registers, int(registers)), max(earlier.spilled_bytes, int(spilled))
        )
    for computation in hlo.parse(compiled.as_text()).values() if most else ():
        for op in computation.values():
            if op.kernel in most:
                _usages.setdefault(op.kernel_hash, most[op.kernel])
    return compiled


def _with_report(compile_program: Callable[[], Any]) -> tuple[Any, str]:
    """Native code prints the report, so the process's own standard output is redirected."""
    was_asked_for = DUMP_VARIABLE in os.environ
    os.environ.setdefault(DUMP_VARIABLE, "1")
    sys.stdout.flush()
    stdout = os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        try:
            compiled = compile_program()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
            if not was_asked_for:
                del os.environ[DUMP_VARIABLE]
        file.seek(0)
        report = file.read().decode(errors="replace")
    if was_asked_for:
        print(report, end="", flush=True)
    return compiled, report
