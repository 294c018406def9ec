"""The processes of `jax.distributed`. Each runs the same program, and the first one writes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from audex_jax.common import slurm
from audex_jax.common.errors import AudexError, InputError

HEARTBEAT_SECONDS = 30
JAX_THAT_HANGS_ACROSS_CPUS = "0.12.1"  # in Gloo's collectives, which GPUs do not use
LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
LOST_PEER_WORDS = (
    "gloo",
    "nccl",
    "heartbeat",
    "connection closed",
    "connection reset",
    "coordination",
)


class HostError(AudexError):
    """Another host has stopped."""


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Join `count` hosts as number `index`. It does nothing if all three are None."""
    if coordinator is None and count is None and index is None:
        return
    if coordinator is None or count is None or index is None:
        raise InputError("--coordinator, --hosts and --host-index go together")
    if not 0 <= index < count:
        raise InputError(f"--host-index should be from 0 to {count - 1}, not {index}")
    if not coordinator.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator should be like node1:1234, not {coordinator!r:.40}")
    is_loopback = coordinator.startswith(LOOPBACK_PREFIXES)
    jax.distributed.initialize(
        coordinator_address=coordinator,
        num_processes=count,
        process_id=index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if is_loopback else None,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def join_slurm() -> None:
    """Join all the tasks of an `srun`, each with its share of the node's GPUs.

    It must come before JAX first uses a device. It does nothing for a single task, or if the
    hosts have already joined.
    """
    if not _has_unjoined_tasks():
        return
    # To JAX an empty list means every GPU, and None means just one.
    device_ids = slurm.local_device_ids() or []
    try:
        jax.distributed.initialize(
            local_device_ids=device_ids,
            cluster_detection_method="slurm",
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the other SLURM tasks: {error}") from None


def join_slurm_if_too_few(devices_wanted: int) -> None:
    """Join the tasks of an `srun`, unless this one is known to have enough devices."""
    if not _has_unjoined_tasks():
        return
    cpu_devices = int(os.environ.get("JAX_NUM_CPU_DEVICES") or 1)
    gpus = slurm.local_device_ids() or []
    if devices_wanted > max(len(gpus), cpu_devices):
        join_slurm()


def check_joined() -> None:
    """Refuse to write a folder that the other tasks of an `srun` may each be writing too."""
    if _has_unjoined_tasks():
        raise InputError(
            f"this is one of {slurm.task_count()} SLURM tasks that have not joined; call "
            "audex_jax.join_slurm() before loading the model, or set "
            f"{slurm.INDEPENDENT_VARIABLE}=1 if each task has a folder of its own"
        )


def _has_unjoined_tasks() -> bool:
    return slurm.task_count() > 1 and not jax.distributed.is_initialized()


def is_leader() -> bool:
    """Whether this is the host that writes."""
    return jax.process_index() == 0


def spans_hosts(mesh: object) -> bool:
    """Whether `mesh` has devices of another host."""
    return isinstance(mesh, Mesh) and len(mesh.local_devices) < mesh.size


def check_can_span(mesh: Mesh) -> None:
    """Refuse a mesh on which the hosts would wait for each other for ever."""
    is_on_cpus = mesh.devices.flat[0].platform == "cpu"
    if is_on_cpus and spans_hosts(mesh) and jax.__version__ == JAX_THAT_HANGS_ACROSS_CPUS:
        raise InputError(
            f"a mesh across the CPUs of several hosts hangs in JAX {jax.__version__}; "
            "upgrade with `pip install 'jax>=0.12.2,<0.13'`"
        )


def gathered(value: Any) -> np.ndarray:
    """Every host's `value`, stacked."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(np.asarray(value)))


def gathered_texts(texts: Sequence[str]) -> list[str]:
    """Every host's `texts`, one host after another."""
    data = np.frombuffer(json.dumps(texts).encode(), np.uint8)
    size = gathered(len(data)).max()
    by_host = gathered(np.pad(data, (0, size - len(data)), constant_values=ord(" ")))
    return [text for row in by_host for text in json.loads(row.tobytes())]


def meet(at: str) -> None:
    """Wait until every host has reached the barrier named `at`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(at)


@contextmanager
def together() -> Iterator[None]:
    """Raise on every host if the block raises on any, so that none is left waiting."""
    try:
        yield
    except Exception:
        gathered(True)
        raise
    failed = gathered(False)
    if failed.any():
        raise HostError(f"host {failed.argmax()} has stopped with an error; see its output")


@contextmanager
def watching() -> Iterator[None]:
    """Name the cause when a collective fails because a host has gone."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_lost = any(word in str(error).lower() for word in LOST_PEER_WORDS)
        if isinstance(error, AudexError) or not is_lost or not jax.distributed.is_initialized():
            raise
        raise HostError(
            "another host has stopped or cannot be reached; start them all again to resume "
            f"({str(error).splitlines()[0]:.160})"
        ) from None
