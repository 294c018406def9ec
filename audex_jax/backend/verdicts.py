"""Whether each kernel is right and faster on a card, from results that are kept case by case."""

import hashlib
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock
from tqdm import tqdm

import modeling
from audex_jax.backend.cases import Case
from audex_jax.backend.compiled import cache_folder
from audex_jax.backend.supervising import Result, results_of
from audex_jax.common.files import write_json
from audex_jax.common.provenance import installed
from audex_jax.common.text_files import read_json

SOURCES = (Path(modeling.__file__).parent / "ops", Path(__file__).parent)


class KernelVerdict(NamedTuple):
    # `unchecked` says nothing about the kernel, so the next load tries again.
    outcome: Literal["faster", "slower", "failed", "unchecked"]
    detail: str

    def __str__(self) -> str:
        return f"{self.outcome}: {self.detail}"


def verdicts_on(
    device: Any, cases: Sequence[Case], *, again: bool = False
) -> dict[str, KernelVerdict]:
    """By kernel. Only cases that have no result yet are run; `again` forgets every result first."""
    with tempfile.TemporaryDirectory() as scratch:
        file = (cache_folder("verdicts") or Path(scratch)) / f"{_digest(device)}.json"
        with FileLock(f"{file}.lock"):  # processes that shared a card would spoil its timings
            if again:
                file.unlink(missing_ok=True)
            kept = read_json(file) if file.exists() else {}
            results = {key: Result(*fields) for key, fields in kept.items()}
            wanted = [case for case in cases if case.key not in results]
            title = "Checking that the GPU kernels are right and faster, once for this card"
            found = results_of(device, wanted)
            progress = tqdm(
                found, title, len(wanted), leave=False, unit="shape", disable=not wanted
            )
            for case, result in progress:
                results[case.key] = result
                if result.is_certain:
                    kept[case.key] = result
                    write_json(file, kept)
    by_kernel = defaultdict(list)
    for case in cases:
        by_kernel[case.call.variant].append((case, results[case.key]))
    return {name: _judged(pairs) for name, pairs in by_kernel.items()}


def source_digest(folders: Sequence[Path]) -> str:
    """Of the code in `folders`, and of the version of JAX that runs it."""
    digest = hashlib.sha256(str(installed(("jax", "jaxlib"))).encode())
    for source in sorted(file for folder in folders for file in folder.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _digest(device: Any) -> str:
    described = f"{device.device_kind} {device.client.platform_version} {source_digest(SOURCES)}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _judged(pairs: list[tuple[Case, Result]]) -> KernelVerdict:
    for case, result in pairs:
        if result.fault and result.is_certain:
            return KernelVerdict("failed", result.fault)
        if result.error > 1:
            distance = f"it is {result.error:.3g} tolerances from the plain definition"
            return KernelVerdict("failed", f"{distance} at {case.workloads[0]}")
    if faults := [result.fault for _, result in pairs if result.fault]:
        return KernelVerdict("unchecked", faults[0])
    speedups = _speedups(pairs)
    mean = statistics.geometric_mean(speedups.values())
    detail = f"{mean:.2f} times the plain speed"
    worst = min(speedups, key=speedups.__getitem__)
    if speedups[worst] < 1 < mean:
        detail += f", but {speedups[worst]:.2f} at {worst}"
    return KernelVerdict("faster" if mean > 1 else "slower", detail)


def _speedups(pairs: list[tuple[Case, Result]]) -> dict[str, float]:
    """By workload, within which a long call counts for more than a short one."""
    fallback: dict[str, float] = defaultdict(float)
    kernel: dict[str, float] = defaultdict(float)
    for case, result in pairs:
        for workload in case.workloads:
            fallback[workload] += result.fallback_seconds
            kernel[workload] += result.kernel_seconds
    return {workload: fallback[workload] / kernel[workload] for workload in kernel}
