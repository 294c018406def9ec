"""Spreading an evaluation over the processes of `jax.distributed`, which share a folder."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from audex_jax.common.errors import InputError
from eval.evaluation import Evaluation
from eval.journal import Journal, open_journal

SHARES = ".hosts"
LOOPBACK = ("localhost:", "127.", "[::1]:")


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    if coordinator is None and count is None and index is None:
        return
    if coordinator is None or count is None or index is None:
        raise InputError("--coordinator, --hosts and --host-index go together")
    if not 0 <= index < count:
        raise InputError(f"--host-index should be from 0 to {count - 1}, not {index}")
    if not coordinator.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator should be like node1:1234, not {coordinator!r:.40}")
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if coordinator.startswith(LOOPBACK) else None,
    )


def do_share(evaluation: Evaluation, folder: Path, identity: dict[str, Any]) -> None:
    """Do this host's part in a folder of its own, and wait until the others have done theirs."""
    own = np.frombuffer(hashlib.sha256(json.dumps(identity).encode()).digest(), np.uint8)
    if (multihost_utils.process_allgather(own) != own).any():
        raise InputError("the hosts were given different models, sentences or settings")
    index, gathered = jax.process_index(), Journal(folder)
    items = evaluation.items[index :: jax.process_count()]
    if not all(gathered.has_audio(item.path) for item in items):
        with open_journal(folder / SHARES / str(index), identity) as journal:
            evaluation.work_on(journal, items)
    meet("done")


def gather(journal: Journal) -> None:
    for share in sorted((journal.folder / SHARES).glob("*")):
        journal.adopt(Journal(share))
    shutil.rmtree(journal.folder / SHARES, ignore_errors=True)


def meet(at: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(at)
