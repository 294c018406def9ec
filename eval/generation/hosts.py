"""Spreading an evaluation over the processes of `jax.distributed`, which share a folder."""

import shutil
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.files import write_json, writing
from audex_jax.common.hosts import gathered, meet
from audex_jax.common.text_files import read_json
from eval.generation.plan import Plan, Runs
from eval.generation.speaking import keep, missing_from, recordings_of
from eval.generation.systems import Item
from eval.names import key_of
from eval.storage.folder import opened
from eval.storage.journal import Journal
from eval.storage.reuse import StoredWork

SHARES, ASSIGNMENT = ".hosts", "assignment.json"

Work = Callable[[StoredWork, Sequence[Item]], object]  # speaks and scores the items


def check_agree(settings: str) -> None:
    digest = np.frombuffer(key_of(settings).encode(), np.uint8)
    if (gathered(digest) != digest).any():
        raise InputError("the hosts were given different models, sentences or settings")


def lead(plan: Plan, runs: Runs, store: StoredWork, work: Work) -> None:
    """Tell the other hosts what the folder lacks, take a share of it, and gather theirs."""
    if jax.process_count() == 1:
        return
    assignment = {
        "folders": [str(PurePosixPath(run[0].path).parent) for run in runs],
        "stems": [PurePosixPath(item.path).stem for item in runs[0]],
        "missing": [item.path for item in missing_from(store, list(chain(*runs)))],
        "run_id": store.run_id,
    }
    with writing(store.folder / SHARES):
        (store.folder / SHARES).mkdir()
    write_json(store.folder / SHARES / ASSIGNMENT, assignment)
    follow(plan, store.folder, work)
    gather(store)


def follow(plan: Plan, folder: Path, work: Work) -> None:
    """Do this host's share in a folder of its own, and wait until the others have done theirs."""
    meet("planned")
    assignment, index = read_json(folder / SHARES / ASSIGNMENT), jax.process_index()
    items = list(chain(*plan.runs_in(assignment["folders"], assignment["stems"])))
    by_path = {item.path: item for item in reversed(items)}
    missing = [by_path[path] for path in assignment["missing"]]
    share = {item.path for item in missing[index :: jax.process_count()]}
    with opened(folder / SHARES / str(index), reuse=False) as store:
        store.run_id = assignment["run_id"]
        # A model that spans the hosts needs them all for every clip. They share the measuring.
        for recording in recordings_of([item for item in missing if item.system.spans_hosts]):
            if recording[0].path in share:
                keep(store, recording)
        work(store, [item for item in items if item.path in share])
    meet("done")


def gather(store: StoredWork) -> None:
    """Take over the hosts' shares, of this run or of one that was killed."""
    for share in sorted((store.folder / SHARES).glob("*/")):
        store.adopt(Journal(share))
    shutil.rmtree(store.folder / SHARES, ignore_errors=True)
