"""Spreading an evaluation over the processes of `jax.distributed`, which share a folder."""

import shutil
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.files import write_json, writing
from audex_jax.common.hosts import gathered, meet
from audex_jax.common.text_files import read_json
from eval.generation.plan import Plan, Runs
from eval.generation.speaking import missing_from, recordings_of, store
from eval.generation.systems import Item
from eval.names import key_of
from eval.storage.folder import opened
from eval.storage.journal import Journal
from eval.storage.reuse import ReusePolicy

SHARES, ASSIGNMENT = ".hosts", "assignment.json"

Work = Callable[[Sequence[Item], Journal, ReusePolicy], object]  # speaks and scores the items


def check_agree(identity: dict[str, Any]) -> None:
    digest = np.frombuffer(key_of(identity).encode(), np.uint8)
    if (gathered(digest) != digest).any():
        raise InputError("the hosts were given different models, sentences or settings")


def lead(plan: Plan, runs: Runs, journal: Journal, work: Work) -> None:
    """Tell the other hosts what the folder lacks, take a share of it, and gather theirs."""
    if jax.process_count() == 1:
        return
    assignment = {
        "folders": [str(PurePosixPath(run[0].path).parent) for run in runs],
        "stems": [PurePosixPath(item.path).stem for item in runs[0]],
        "missing": [item.path for item in missing_from(journal, list(chain(*runs)))],
        "run_id": journal.run_id,
    }
    with writing(journal.folder / SHARES):
        (journal.folder / SHARES).mkdir()
    write_json(journal.folder / SHARES / ASSIGNMENT, assignment)
    follow(plan, journal.folder, work)
    gather(journal)


def follow(plan: Plan, folder: Path, work: Work) -> None:
    """Do this host's share in a folder of its own, and wait until the others have done theirs."""
    meet("planned")
    assignment, index = read_json(folder / SHARES / ASSIGNMENT), jax.process_index()
    items = list(chain(*plan.runs_in(assignment["folders"], assignment["stems"])))
    by_path = {item.path: item for item in reversed(items)}
    missing = [by_path[path] for path in assignment["missing"]]
    share = {item.path for item in missing[index :: jax.process_count()]}
    with opened(folder / SHARES / str(index), reuse=False) as (journal, policy):
        journal.run_id = assignment["run_id"]
        # A model that spans the hosts needs them all for every clip. They share the measuring.
        for recording in recordings_of([item for item in missing if item.system.spans_hosts]):
            if recording[0].path in share:
                store(journal, recording)
        work([item for item in items if item.path in share], journal, policy)
    meet("done")


def gather(journal: Journal) -> None:
    """Take over the hosts' shares, of this run or of one that was killed."""
    for share in sorted((journal.folder / SHARES).glob("*/")):
        journal.adopt(Journal(share))
    shutil.rmtree(journal.folder / SHARES, ignore_errors=True)
