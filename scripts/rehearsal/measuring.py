"""Running a command with empty caches, and telling where its time and memory went."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from jaxtyping import Bool, Float

from audex_jax.common.timing import COMPILE_EVENTS, EVENTS

ROOT = Path(__file__).parents[2]
SAMPLE_SECONDS = 0.02
# Settings of the person who rehearses, which would fill a cache or lead to another machine.
DROPPED_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "XDG_", "AUDEX_JAX_CACHE")
DROPPED_SUFFIXES = ("_PROXY", "_CACHE_DIR")
PHASE_EVENTS = {
    "download": f"{EVENTS}download",
    "load": f"{EVENTS}read",
    "compile": COMPILE_EVENTS,
    "speech": f"{EVENTS}speech",
}


class PhaseUsage(NamedTuple):
    """The time and the memory that one phase of a command took."""

    seconds: float
    peak_bytes: int  # resident on the host


@dataclass(frozen=True)
class MeasuredRun:
    """A command that has ended: what it reported, and samples of its memory over time."""

    status: int
    records: list[dict[str, Any]]  # as `observed` writes them
    times: Float[np.ndarray, " samples"]
    resident_bytes: Float[np.ndarray, " samples"]

    @property
    def refused_hosts(self) -> set[str]:
        return {record["refused"] for record in self.records if "refused" in record}

    def usage(self) -> dict[str, PhaseUsage]:
        """What each phase and the whole run took. Phases overlap, but speech omits compiling."""
        phases = {phase: self._during(event) for phase, event in PHASE_EVENTS.items()}
        phases["speech"] &= ~phases["compile"]
        phases["whole"] = np.ones(len(self.times), bool)
        intervals = np.diff(self.times, prepend=self.times[0])
        return {
            phase: PhaseUsage(intervals[during].sum(), self.resident_bytes[during].max(initial=0))
            for phase, during in phases.items()
        }

    def _during(self, event_prefix: str) -> Bool[np.ndarray, " samples"]:
        """Which samples were taken during an event whose name starts so."""
        during = np.zeros(len(self.times), bool)
        for record in self.records:
            if record.get("event", "").startswith(event_prefix):
                first, last = np.searchsorted(self.times, (record["start"], record["end"]))
                during[first:last] = True
        return during


def cache_in(home: Path) -> Path:
    return home / ".cache"


def run_as_new_user(command: Sequence[str], home: Path, hub_url: str) -> MeasuredRun:
    """Run `python -m COMMAND` in `home`, which holds every cache. Its output goes to stderr."""
    log = home / "observed.jsonl"
    log.touch()
    arguments = [sys.executable, "-m", "scripts.rehearsal.observed", str(log), *command]
    samples = [(time.time(), 0)]
    with subprocess.Popen(
        arguments, cwd=home, env=_environment(home, hub_url), stdout=sys.__stderr__
    ) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                samples.append((time.time(), process.memory_info().rss))
            time.sleep(SAMPLE_SECONDS)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    times, resident_bytes = np.transpose(samples)
    return MeasuredRun(child.returncode, records, times, resident_bytes)


def _environment(home: Path, hub_url: str) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(DROPPED_PREFIXES) and not name.upper().endswith(DROPPED_SUFFIXES)
    }
    return inherited | {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache_in(home)),
        "HF_ENDPOINT": hub_url,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)]),
    }
