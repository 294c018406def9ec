"""Listing a commit on the Hugging Face hub, and downloading its files.

huggingface_hub does the transfers, the retries, the cache of files and the offline mode. The list
of a commit's files is requested and cached here, because the library's ways fall short:

- `model_info` and `resolve_revision` give up at once on a rate limit.
- `list_repo_tree` and `snapshot_download` have no timeout, so a silent network would hold up a
  model that is wholly cached.
- Only `snapshot_download` fills the library's cache of trees. We fetch one file at a time, since
  a config or an index says which file is needed next.
"""

import json
import shutil
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from audex_jax.checkpoint.hub.errors import MissingRevisionError, explain_failure
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import write_json, write_whole

TIMEOUT_SECONDS = 15
MAX_RETRIES = 5
RETRIED_STATUSES = (429, 500, 502, 503, 504)
SHORT_HASH_LENGTH = 7
REFS_FOLDER = "audex-jax"


class Snapshot(NamedTuple):
    """A commit's folder in the cache, and the size of each file that the commit has."""

    folder: Path
    sizes: dict[str, int] | None  # None if another program filled the cache

    @property
    def commit(self) -> str:
        return self.folder.name


def fetch_snapshot(repo_id: str, revision: str, *, retry: bool) -> Snapshot:
    """Ask the hub for the commit and the files of `revision`, and cache its answer."""
    try:
        commit, sizes = _request_listing(repo_id, revision, retry=retry)
    except Exception as error:  # the library's versions use different HTTP clients
        raise explain_failure(repo_id, error) from None
    if _names_another_commit(revision, commit):  # as a mirror that holds only main may answer
        raise MissingRevisionError(
            f"the hub answers with the commit {commit} of {repo_id} when asked for {revision}",
            HTTPStatus.OK,
        )
    with suppress(OSError, ValueError):  # a shared cache may be read-only
        # `hf cache` takes a repository without this folder for a corrupt one.
        _snapshots_folder(repo_id).mkdir(parents=True, exist_ok=True)
        for alias in {revision, commit}:
            listing = _listing_file(repo_id, alias)
            listing.parent.mkdir(exist_ok=True)
            write_json(listing, {"commit": commit, "sizes": sizes})
    return Snapshot(_snapshots_folder(repo_id) / commit, sizes)


def find_cached_snapshot(repo_id: str, revision: str) -> Snapshot | None:
    """The snapshot that `revision` named when the hub last answered, if the cache has it."""
    with suppress(OSError, ValueError):
        listing = json.loads(_listing_file(repo_id, revision).read_bytes())
        folder = _snapshots_folder(repo_id) / listing["commit"]
        if folder.is_dir() and not _names_another_commit(revision, folder.name):
            return Snapshot(folder, listing["sizes"])
    unlisted = _find_unlisted_folder(repo_id, revision)
    return Snapshot(unlisted, sizes=None) if unlisted else None


def protect_from_pruning(repo_id: str, revision: str, commit: str) -> None:
    """Point a ref at a cached commit, since `hf cache prune` deletes those that have none.

    There is one ref for each `revision`, so a commit that its branch has left can be pruned.
    """
    if not (_snapshots_folder(repo_id) / commit).is_dir():
        return  # a ref to a missing snapshot would make `hf cache` reject the whole repository
    # The branch's own ref would send other libraries, when offline, to our partial snapshot.
    ref = _cache_folder(repo_id) / "refs" / REFS_FOLDER / quote(revision, safe="")
    with suppress(OSError, ValueError):  # a shared cache may be read-only
        if ref.is_file() and ref.read_text() == commit:
            return
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_whole(ref, commit)


def is_known_absent(repo_id: str, file: str, commit: str | None) -> bool:
    """Whether the cache has recorded that the commit has no such file."""
    # The result is a path, None for "not known", or a private marker for "known to be absent".
    result = try_to_load_from_cache(repo_id, file, revision=commit)
    return result is not None and not isinstance(result, str)


def check_disk_space(repo_id: str, needed_bytes: int) -> None:
    """Raise unless the cache's disk can take that much more."""
    cache = _cache_folder(repo_id)
    existing = cache
    while not existing.exists():
        existing = existing.parent
    free_bytes = shutil.disk_usage(existing).free
    if needed_bytes > free_bytes:
        raise CheckpointError(
            f"{repo_id} needs {needed_bytes / 1e6:,.0f} MB more disk space in {cache.parent}, "
            f"which has {free_bytes / 1e6:,.0f} MB free; "
            "make room, or set HF_HOME to a larger disk"
        )


def download(repo_id: str, file: str, commit: str | None) -> Path:
    """Download a file into the cache. The library retries, and resumes a broken transfer."""
    try:
        return Path(hf_hub_download(repo_id, file, revision=commit, cache_dir=_cache_root()))
    except Exception as error:  # the library's versions use different HTTP clients
        raise explain_failure(f"{repo_id}/{file}", error) from None


def _request_listing(repo_id: str, revision: str, *, retry: bool) -> tuple[str, dict[str, int]]:
    """The commit that the hub gives for `revision`, and the size of each of its files."""
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quote(revision, safe='')}",
        params={"blobs": True},
        headers=build_hf_headers(),
        timeout=TIMEOUT_SECONDS,
        max_retries=MAX_RETRIES if retry else 0,
        retry_on_exceptions=(),  # a missing network is reported at once
        retry_on_status_codes=RETRIED_STATUSES,
    )
    hf_raise_for_status(response)
    info = response.json()
    sizes = {file["rfilename"]: file.get("size") or 0 for file in info["siblings"]}
    return info["sha"], sizes


def _names_another_commit(revision: str, commit: str) -> bool:
    """Whether `revision` is a whole hash, and not that of `commit`."""
    return REGEX_COMMIT_HASH.fullmatch(revision) is not None and revision != commit


def _find_unlisted_folder(repo_id: str, revision: str) -> Path | None:
    """The folder into which another program has downloaded files of `revision`."""
    with suppress(OSError, ValueError):
        # Ignoring every file makes the library accept a partial download.
        folder = snapshot_download(
            repo_id, revision=revision, local_files_only=True, ignore_patterns="*"
        )
        return Path(folder)
    # The library knows branches, tags and whole hashes. A revision may also be the start of a hash.
    if len(revision) >= SHORT_HASH_LENGTH:
        for snapshot in _snapshots_folder(repo_id).glob("*"):
            if snapshot.name.startswith(revision):
                return snapshot
    return None


def _cache_root() -> Path:
    """The hub's cache, with its links resolved."""
    # The library resolves the paths that it returns, and they must lie in our snapshot's folder.
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def _cache_folder(repo_id: str) -> Path:
    return _cache_root() / repo_folder_name(repo_id=repo_id, repo_type="model")


def _snapshots_folder(repo_id: str) -> Path:
    return _cache_folder(repo_id) / "snapshots"


def _listing_file(repo_id: str, revision: str) -> Path:
    return _cache_folder(repo_id) / "listings" / f"{quote(revision, safe='')}.json"
