"""Whether each kernel is right and faster on a card, from results that are cached case by case."""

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
from audex_jax.backend.supervising import CaseResult, check_cases
from audex_jax.common.files import write_json
from audex_jax.common.provenance import installed
from audex_jax.common.text_files import read_json

SOURCES = (Path(modeling.__file__).parent / "ops", Path(__file__).parent)


class KernelVerdict(NamedTuple):
    """What the check of one kernel came to. Only a `faster` one is used."""

    # `unchecked` says nothing about the kernel, so the next load tries again.
    outcome: Literal["faster", "slower", "failed", "unchecked"]
    detail: str

    def __str__(self) -> str:
        return f"{self.outcome}: {self.detail}"


def verdicts_on(
    device: Any, cases: Sequence[Case], *, again: bool = False
) -> dict[str, KernelVerdict]:
    """Each kernel's verdict, by its name.

    Only cases that have no cached result are run. `again` forgets every result first.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = cache_folder("verdicts") or Path(scratch)
        file = folder / f"{_device_digest(device)}.json"
        with FileLock(f"{file}.lock"):  # processes that shared a card would spoil its timings
            if again:
                file.unlink(missing_ok=True)
            results = _load_or_check(device, cases, file)
    by_kernel = defaultdict(list)
    for case in cases:
        by_kernel[case.call.variant].append((case, results[case.key]))
    return {name: _judge_kernel(checked) for name, checked in by_kernel.items()}


def _load_or_check(device: Any, cases: Sequence[Case], file: Path) -> dict[str, CaseResult]:
    """Results by the case's key: those in `file`, and new ones, which are added to it."""
    cached = read_json(file) if file.exists() else {}
    results = {key: CaseResult(*fields) for key, fields in cached.items()}
    missing = [case for case in cases if case.key not in results]
    progress = tqdm(
        check_cases(device, missing),
        desc="Checking that the GPU kernels are right and faster, once for this card",
        total=len(missing),
        leave=False,
        unit="shape",
        disable=not missing,
    )
    for case, result in progress:
        results[case.key] = result
        if result.is_certain:
            cached[case.key] = result
            write_json(file, cached)
    return results


def source_digest(folders: Sequence[Path]) -> str:
    """A digest of the code in `folders`, and of the version of JAX that runs it."""
    digest = hashlib.sha256(str(installed(("jax", "jaxlib"))).encode())
    for source in sorted(file for folder in folders for file in folder.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _device_digest(device: Any) -> str:
    """A digest of all that a result depends on, apart from its case."""
    description = f"{device.device_kind} {device.client.platform_version} {source_digest(SOURCES)}"
    return hashlib.sha256(description.encode()).hexdigest()[:16]


def _judge_kernel(checked: list[tuple[Case, CaseResult]]) -> KernelVerdict:
    for case, result in checked:
        if result.fault and result.is_certain:
            return KernelVerdict("failed", result.fault)
        if result.error > 1:
            distance = f"it is {result.error:.3g} tolerances from the plain definition"
            return KernelVerdict("failed", f"{distance} at {case.workloads[0]}")
    for _, result in checked:
        if result.fault:
            return KernelVerdict("unchecked", result.fault)
    speedups = _speedups(checked)
    mean = statistics.geometric_mean(speedups.values())
    detail = f"{mean:.2f} times the plain speed"
    worst = min(speedups, key=lambda workload: speedups[workload])
    if speedups[worst] < 1 < mean:
        detail += f", but {speedups[worst]:.2f} at {worst}"
    return KernelVerdict("faster" if mean > 1 else "slower", detail)


def _speedups(checked: list[tuple[Case, CaseResult]]) -> dict[str, float]:
    """The kernel's speed-up in each workload, where a long call counts for more than a short."""
    fallback: dict[str, float] = defaultdict(float)
    kernel: dict[str, float] = defaultdict(float)
    for case, result in checked:
        for workload in case.workloads:
            fallback[workload] += result.fallback_seconds
            kernel[workload] += result.kernel_seconds
    return {workload: fallback[workload] / kernel[workload] for workload in kernel}
