"""Spreading an evaluation over the processes of `jax.distributed`, which share a folder."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from more_itertools import map_reduce

from audex_jax.common.errors import InputError
from audex_jax.common.files import locked_folder, write_json, writing
from audex_jax.common.hosts import gathered, meet
from audex_jax.common.text_files import read_json
from eval.evaluation import Evaluation, Runs
from eval.journal import Journal

SHARES, PLAN = ".hosts", "plan.json"


def check_agree(identity: dict[str, Any]) -> None:
    own = np.frombuffer(hashlib.sha256(json.dumps(identity).encode()).digest(), np.uint8)
    if (gathered(own) != own).any():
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
        mine = [[item for item in run if item.path in own] for run in runs]
        lacking = {item.path: item for run in reversed(runs) for item in reversed(run)}
        # A model that spans the hosts needs them all for every clip. They share the measuring.
        jointly = [lacking[path] for path in plan["missing"] if lacking[path].system.spans_hosts]
        for system, items in map_reduce(jointly, lambda item: item.system).items():
            for item, wav, facts in system.record(items):
                if item.path in own:
                    journal.put_audio(item.path, wav, facts)
        evaluation.work_on(journal, mine)
    meet("done")


def gather(journal: Journal) -> None:
    for share in sorted((journal.folder / SHARES).glob("*/")):
        journal.adopt(Journal(share))
    shutil.rmtree(journal.folder / SHARES, ignore_errors=True)
