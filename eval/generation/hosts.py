"""Spreading an evaluation over the processes of `jax.distributed`, which share a folder."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path, PurePosixPath

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.files import write_json, writing
from audex_jax.common.hosts import gathered, meet
from audex_jax.common.text_files import read_json
from eval.generation.plan import Plan, Runs
from eval.generation.speaking import missing_items, record_items, store_clip
from eval.generation.systems import Item
from eval.names import key_of
from eval.storage.folder import open_store
from eval.storage.journal import Journal
from eval.storage.reuse import StoredWork

SHARES_FOLDER = ".hosts"
ASSIGNMENT_FILE = "assignment.json"

SpeakAndScore = Callable[[StoredWork, Sequence[Item]], object]


@dataclass(frozen=True)
class HostAssignment:
    """What the leader tells the other hosts."""

    folders: list[str]  # of each run
    stems: list[str]  # of each sentence's file
    missing: list[str]  # the paths of the clips that have to be spoken
    run_id: str


def check_agree(settings: str) -> None:
    """Refuse to go on unless every host gives the same `settings`."""
    digest = np.frombuffer(key_of(settings).encode(), np.uint8)
    if (gathered(digest) != digest).any():
        raise InputError("the hosts were given different models, sentences or settings")


def lead(plan: Plan, runs: Runs, store: StoredWork, speak_and_score: SpeakAndScore) -> None:
    """Tell the other hosts which clips are missing, take a share of them, and gather theirs."""
    if jax.process_count() == 1:
        return
    assignment = HostAssignment(
        folders=[str(PurePosixPath(run[0].path).parent) for run in runs],
        stems=[PurePosixPath(item.path).stem for item in runs[0]],
        missing=[item.path for item in missing_items(store, list(chain(*runs)))],
        run_id=store.run_id,
    )
    shares_folder = store.folder / SHARES_FOLDER
    with writing(shares_folder):
        shares_folder.mkdir()
    write_json(shares_folder / ASSIGNMENT_FILE, asdict(assignment))
    speak_share(plan, store.folder, speak_and_score)
    gather_shares(store)


def speak_share(plan: Plan, folder: Path, speak_and_score: SpeakAndScore) -> None:
    """Do this host's share in a separate folder, and wait until the others have done theirs."""
    meet("planned")
    shares_folder = folder / SHARES_FOLDER
    assignment = HostAssignment(**read_json(shares_folder / ASSIGNMENT_FILE))
    items = list(chain(*plan.build_runs(assignment.folders, assignment.stems)))
    first_item_at = {item.path: item for item in reversed(items)}
    missing = [first_item_at[path] for path in assignment.missing]
    host = jax.process_index()
    share = set(assignment.missing[host :: jax.process_count()])

    with open_store(shares_folder / str(host), reuse=False) as store:
        store.run_id = assignment.run_id
        # A model that spans the hosts needs them all for every clip. They share the measuring.
        joint_items = [item for item in missing if item.system.spans_hosts]
        for spoken in record_items(joint_items):
            if spoken.item.path in share:
                store_clip(store, spoken)
        speak_and_score(store, [item for item in items if item.path in share])
    meet("done")


def gather_shares(store: StoredWork) -> None:
    """Take over the hosts' shares, of this run or of one that was killed."""
    shares_folder = store.folder / SHARES_FOLDER
    for share in sorted(shares_folder.glob("*/")):
        store.adopt(Journal(share))
    shutil.rmtree(shares_folder, ignore_errors=True)
