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
from audex_jax.common.files import locked_folder, write_json, writing
from audex_jax.common.text_files import read_json
from eval.evaluation import Evaluation, Runs
from eval.journal import Journal

SHARES, PLAN = ".hosts", "plan.json"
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


def check_agree(identity: dict[str, Any]) -> None:
    if jax.process_count() > 1:
        own = np.frombuffer(hashlib.sha256(json.dumps(identity).encode()).digest(), np.uint8)
        if (multihost_utils.process_allgather(own) != own).any():
            raise InputError("the hosts were given different models, sentences or settings")


def lead(evaluation: Evaluation, journal: Journal, runs: Runs) -> None:
    """Tell the other hosts what the folder lacks, take a share of it, and gather theirs."""
    gather(journal)
    if jax.process_count() > 1:
        plan = {
            "paths": [[item.path for item in run] for run in runs],
            "missing": [item.path for item in evaluation.missing(journal, runs)],
            "versions": [journal.versions[id(own)] for own in evaluation.functions],
        }
        with writing(journal.folder / SHARES):
            (journal.folder / SHARES).mkdir()
        write_json(journal.folder / SHARES / PLAN, plan)
        follow(evaluation, journal.folder)
        gather(journal)


def follow(evaluation: Evaluation, folder: Path) -> None:
    """Do this host's share in a folder of its own, and wait until the others have done theirs."""
    meet("planned")
    plan, index = read_json(folder / SHARES / PLAN), jax.process_index()
    own = set(plan["missing"][index :: jax.process_count()])
    with locked_folder(share := folder / SHARES / str(index), "evaluation"):
        journal = Journal(share)
        journal.versions = dict(zip(map(id, evaluation.functions), plan["versions"], strict=True))
        runs = evaluation.runs_at(plan["paths"])
        evaluation.work_on(journal, [[item for item in run if item.path in own] for run in runs])
    meet("done")


def gather(journal: Journal) -> None:
    for share in sorted((journal.folder / SHARES).glob("*/")):
        journal.adopt(Journal(share))
    shutil.rmtree(journal.folder / SHARES, ignore_errors=True)


def meet(at: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(at)
