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
    """What each thread of a kernel uses."""

    registers: int
    spilled_bytes: int


# By a kernel's hash. XLA assembles a kernel once in a process, so later programs print nothing.
_usages: dict[str, RegisterUsage] = {}


def usage_of(op: hlo.HloOp) -> RegisterUsage | None:
    """What an operation's kernel uses, or None if this process has not assembled it."""
    return _usages.get(op.kernel_hash)


def compile_and_record_usage(compile_program: Callable[[], Any]) -> Any:
    """Compile a program, and record what its kernels use, for `usage_of`.

    `ptxas` names a kernel but not its shapes, so each gets the most of those with its name.
    """
    compiled, report = _compile_with_report(compile_program)
    by_name = _parse_report(report)
    if by_name:
        for computation in hlo.parse(compiled.as_text()).values():
            for op in computation.values():
                if op.kernel in by_name:
                    _usages.setdefault(op.kernel_hash, by_name[op.kernel])
    return compiled


def _parse_report(report: str) -> dict[str, RegisterUsage]:
    """For each name, the most that any kernel of that name uses."""
    by_name: dict[str, RegisterUsage] = {}
    for name, spilled_bytes, registers in REPORT.findall(report):
        earlier = by_name.get(name, RegisterUsage(0, 0))
        by_name[name] = RegisterUsage(
            registers=max(earlier.registers, int(registers)),
            spilled_bytes=max(earlier.spilled_bytes, int(spilled_bytes)),
        )
    return by_name


def _compile_with_report(compile_program: Callable[[], Any]) -> tuple[Any, str]:
    """Compile a program, and return it with all that `ptxas` printed."""
    user_wants_report = DUMP_VARIABLE in os.environ
    os.environ.setdefault(DUMP_VARIABLE, "1")
    # Native code prints the report, so the file descriptor itself is redirected.
    sys.stdout.flush()
    stdout = os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        try:
            compiled = compile_program()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
            if not user_wants_report:
                del os.environ[DUMP_VARIABLE]
        file.seek(0)
        report = file.read().decode(errors="replace")
    if user_wants_report:
        print(report, end="", flush=True)
    return compiled, report
