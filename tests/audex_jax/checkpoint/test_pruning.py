"""Our downloads in a cache that huggingface_hub scans and prunes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from audex_jax.checkpoint.hub.repository import open_repository

NAME = "some/model"
OLD, NEW, PINNED = "a" * 40, "b" * 40, "c" * 40  # commits
CONFIG, WEIGHTS = "config.json", "model.safetensors"


@pytest.fixture
def hub(empty_hub):
    for commit in (PINNED, NEW, OLD):
        empty_hub.publish(NAME, commit, {CONFIG: b"{}", WEIGHTS: commit.encode()})
    return empty_hub


def commits_with_refs():
    """The cached commits that a ref points at. The cache must scan without a complaint."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert not cache.warnings
    (repository,) = cache.repos
    return {revision.commit_hash for revision in repository.revisions if revision.refs}


def refs_folder(repository):
    return repository.folder.parent.parent / "refs"


@pytest.mark.slow
def test_pruning_keeps_what_is_in_use_and_frees_what_main_has_left(hub):
    pinned = open_repository(NAME, PINNED).file(WEIGHTS)
    outdated = open_repository(NAME).file(WEIGHTS)
    hub.main[NAME] = NEW
    latest = open_repository(NAME).file(WEIGHTS)

    prune = [Path(sys.executable).with_name("hf"), "cache", "prune", "--yes"]
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    subprocess.run(prune, env=environment, check=True)

    assert not outdated.exists()
    hub.is_down = True
    assert open_repository(NAME, PINNED).file(WEIGHTS) == pinned
    assert open_repository(NAME).file(WEIGHTS) == latest


def test_a_download_without_a_ref_gains_one_when_it_is_next_opened(hub):
    repository = open_repository(NAME)
    repository.file(WEIGHTS)
    shutil.rmtree(refs_folder(repository), ignore_errors=True)
    hub.is_down = True
    open_repository(NAME)
    assert commits_with_refs() == {OLD}


def test_a_commit_gets_no_ref_until_it_has_a_file(hub):
    repository = open_repository(NAME)
    assert commits_with_refs() == set()
    repository.file(CONFIG)
    assert commits_with_refs() == {OLD}


def test_another_librarys_main_is_left_as_it_was(hub):
    hf_hub_download(NAME, WEIGHTS)
    hub.main[NAME] = NEW
    open_repository(NAME).file(CONFIG)
    assert commits_with_refs() == {OLD, NEW}
    assert Path(hf_hub_download(NAME, WEIGHTS, local_files_only=True)).read_text() == OLD


def test_a_cache_that_takes_no_ref_still_loads(hub):
    repository = open_repository(NAME)
    repository.file(WEIGHTS)
    shutil.rmtree(refs_folder(repository), ignore_errors=True)
    refs_folder(repository).touch()  # unlike permissions, a file in the way stops root too
    assert open_repository(NAME).file(WEIGHTS).read_text() == OLD
