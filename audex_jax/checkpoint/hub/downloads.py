"""The Hugging Face hub: what a commit holds, its files, and why either could not be had."""

import errno
import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import write_json

TIMEOUT_SECONDS, RETRIES = 15, 5
SHORT_COMMIT = 7
PASSING_STATUSES = (429, 500, 502, 503, 504)


class Snapshot(NamedTuple):
    """A commit's folder in the cache, and the size of each file that the commit has."""

    folder: Path
    sizes: dict[str, int] | None  # None if another program filled the cache


def resolve(name: str, revision: str, waits: bool) -> Snapshot:
    """Ask the hub. `model_info` would not wait out a rate limit."""
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{name}/revision/{quote(revision, safe='')}",
        params={"blobs": True},
        headers=build_hf_headers(),
        timeout=TIMEOUT_SECONDS,
        max_retries=RETRIES * waits,
        retry_on_exceptions=(),  # a missing network is reported at once
        retry_on_status_codes=PASSING_STATUSES,
    )
    hf_raise_for_status(response)
    info = response.json()
    sizes = {file["rfilename"]: file.get("size") or 0 for file in info["siblings"]}
    with suppress(OSError, ValueError):  # a shared cache may be read-only
        _listing(name, revision).parent.mkdir(parents=True, exist_ok=True)
        for known_as in {revision, info["sha"]}:
            write_json(_listing(name, known_as), {"commit": info["sha"], "sizes": sizes})
    return Snapshot(_cache(name) / "snapshots" / info["sha"], sizes)


def cached(name: str, revision: str) -> Snapshot | None:
    """What `revision` was when the hub last answered."""
    with suppress(OSError, ValueError):
        kept = json.loads(_listing(name, revision).read_bytes())
        if (folder := _cache(name) / "snapshots" / kept["commit"]).is_dir():
            return Snapshot(folder, kept["sizes"])
    with suppress(OSError):
        revision = (_cache(name) / "refs" / revision).read_text()
    folders = (_cache(name) / "snapshots").glob("*") if len(revision) >= SHORT_COMMIT else ()
    return next((Snapshot(own, None) for own in folders if own.name.startswith(revision)), None)


def is_known_absent(name: str, file: str, commit: str | None) -> bool:
    return not isinstance(try_to_load_from_cache(name, file, revision=commit), str | None)


def check_room(name: str, needed: int) -> None:
    cache = _cache(name).absolute()
    free = shutil.disk_usage(next(own for own in (cache, *cache.parents) if own.exists())).free
    if needed > free:
        raise CheckpointError(
            f"{name} needs {needed / 1e6:,.0f} MB more disk space in {cache.parent}, which has "
            f"{free / 1e6:,.0f} MB free; make room, or set HF_HOME to a larger disk"
        )


def download(name: str, file: str, commit: str | None) -> Path:
    """The library retries, and goes on where a connection broke."""
    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except Exception as error:  # each HTTP client that the library has used raises its own
        raise explained(f"{name}/{file}", error) from None


def status_of(error: BaseException) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def explained(what: str, error: BaseException) -> CheckpointError:
    status, cache = status_of(error), constants.HF_HUB_CACHE
    numbers = {getattr(cause, "errno", None) for cause in _causes(error)}
    said = str(error).partition("\n")[0] or type(error).__name__
    if status in (401, 403, 404):
        return CheckpointError(
            f"{what} is not a folder, and the hub answers {status}: check the name and revision, "
            "or accept the model's licence and run `hf auth login`"
        )
    if status == 429:
        reason = "the hub's rate limit is reached (429); wait, or raise it with `hf auth login`"
    elif status:
        reason = f"the hub answers {status}; try again later"
    elif numbers & {errno.ENOSPC, errno.EDQUOT} or "No space left" in said:  # Xet gives no errno
        reason = f"there is no disk space left in {cache}; make room, or set HF_HOME"
    elif numbers & {errno.EACCES, errno.EROFS, errno.ENOTDIR}:
        reason = f"{cache} cannot be written; set HF_HOME to a folder of your own"
    else:
        reason = f"no network, or the hub is unreachable ({said})"
    return CheckpointError(f"cannot download {what}: {reason}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _cache(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))


def _listing(name: str, revision: str) -> Path:
    return _cache(name) / "listings" / f"{quote(revision, safe='')}.json"
