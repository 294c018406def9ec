"""A model's files, in a folder or on the hub. Hub files are downloaded when first asked for."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import StrPath
from audex_jax.common.timing import reported
from audex_jax.common.waits import waiting

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
MAIN = "main"

log = logging.getLogger(__name__)


class Repository:
    """A model's files in a local folder, each named by its path from there."""

    def __init__(self, folder: Path, name: str, revision: str | None = None) -> None:
        self.folder = folder
        self.name = name
        self.revision = revision
        self._before_download: Callable[[], object] = _do_nothing

    @contextmanager
    def before_each_download(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, call `callback` whenever a file turns out not to be cached."""
        self._before_download = callback
        try:
            yield
        finally:
            self._before_download = _do_nothing

    def has(self, file: str) -> bool:
        """Whether the file belongs to the repository, downloaded or not."""
        return self.is_on_disk(file)

    def offers(self, file: str) -> bool:
        """As `has`, for an optional file that changes a result. It raises if that is unknown."""
        return self.has(file)

    def check_room(self, files: Iterable[str]) -> None:
        """Fail before a long download that the disk cannot hold."""

    def file(self, file: str) -> Path:
        """The file's path on disk."""
        relative = PurePosixPath(file)
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError(f"{self.name} refers to {file}, which is outside it")
        if not self.has(file):
            raise CheckpointError(f"{self.name} has no file {file}")
        return self.folder / file

    def files(self) -> list[str]:
        """The names of all the files, sorted."""
        paths = []
        for parent, _, names in os.walk(self.folder, followlinks=True):
            paths += [Path(parent, name) for name in names]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def config(self, file: str = "config.json") -> ConfigFile:
        return ConfigFile.read(self.file(file))

    @property
    def model_type(self) -> object:
        """The `model_type` in `config.json`, or None."""
        if not self.has("config.json"):
            return None
        return self.config().fields.get("model_type")

    @cached_property
    def fingerprint(self) -> str:
        """The commit, or else a digest of every file."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for name in self.files():
            if name.startswith("."):
                continue
            with self.file(name).open("rb") as file:
                digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def size(self, file: str) -> int:
        return self.file(file).stat().st_size

    def is_on_disk(self, file: str) -> bool:
        """Whether the file is on disk."""
        return (self.folder / file).is_file()


class CachedRepository(Repository):
    """What another program has downloaded of a hub repository that is now out of reach."""

    def offers(self, file: str) -> bool:
        from audex_jax.checkpoint.hub import downloads

        if downloads.is_known_absent(self.name, file, self.revision):
            return False
        self.file(file)  # raises if it is not cached, since the release may well have it
        return True

    def file(self, file: str) -> Path:
        if not self.has(file):
            raise _not_cached_error(self.name, file)
        return super().file(file)


class HubRepository(Repository):
    """A hub repository at one commit, whose folder in the cache fills as files are needed."""

    def __init__(
        self,
        folder: Path,
        name: str,
        requested_revision: str,
        sizes: Mapping[str, int],
        *,
        is_online: bool,
    ) -> None:
        super().__init__(folder, name, revision=folder.name)
        self._requested_revision = requested_revision
        self._sizes = sizes
        self._is_online = is_online

    def has(self, file: str) -> bool:
        return file in self._sizes

    def files(self) -> list[str]:
        return sorted(self._sizes)

    def size(self, file: str) -> int:
        return self._sizes.get(file) or super().size(file)

    def check_room(self, files: Iterable[str]) -> None:
        from audex_jax.checkpoint.hub import downloads

        missing = (file for file in set(files) if not self.is_on_disk(file))
        downloads.check_disk_space(self.name, sum(self._sizes.get(file, 0) for file in missing))

    def file(self, file: str) -> Path:
        from audex_jax.checkpoint.hub import downloads

        path = super().file(file)
        if path.is_file():
            return path
        if not self._is_online:
            raise _not_cached_error(self.name, file)
        self.check_room([file])
        self._before_download()
        notice = _download_notice(self.name, file, self._sizes[file])
        with waiting(notice), reported("download"):
            path = downloads.download(self.name, file, self.revision)
        downloads.protect_from_pruning(self.name, self._requested_revision, self.folder.name)
        return path


def open_repository(source: StrPath, revision: str | None = None) -> Repository:
    """Open the folder `source` if there is one, or else the hub repository of that id."""
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise CheckpointError(f"a model is named by a hub id or a folder, not by {source!r:.60}")
    folder = Path(source).expanduser()
    if source != "" and folder.is_dir():
        if revision is not None:
            raise CheckpointError(f"revision is for hub ids, and {source} is a folder")
        return Repository(folder.resolve(), str(source))
    if folder.is_file():
        raise CheckpointError(f"{source} is a file; give the model's folder")
    if not isinstance(source, str) or not HUB_ID.fullmatch(source):
        raise CheckpointError(f"{str(source)!r} is not a folder, a hub id or a known model")
    return open_hub(source, revision)


def open_hub(hub_id: str, revision: str | None = None) -> Repository:
    """Open a hub repository at `revision`, or at main. If the hub fails, use the cached copy."""
    # huggingface_hub is slow to import, and a local model never needs it.
    from audex_jax.checkpoint.hub import downloads, errors

    revision = str(revision or MAIN)  # a short hash may have been typed as a number
    cached = downloads.find_cached_snapshot(hub_id, revision)
    is_online = True
    try:
        snapshot = downloads.fetch_snapshot(hub_id, revision, retry=cached is None)
    except errors.HubError as failure:
        if cached is None:
            raise
        snapshot = cached
        is_online = failure.status is not None
        _log_cached_copy(hub_id, revision, cached.commit, failure)

    downloads.protect_from_pruning(hub_id, revision, snapshot.commit)
    if snapshot.sizes is None:
        return CachedRepository(snapshot.folder, hub_id, snapshot.commit)
    return HubRepository(snapshot.folder, hub_id, revision, snapshot.sizes, is_online=is_online)


def open_pinned(hub_id: str, commit: str, argument: str, value_for_main: str) -> Repository:
    """Open a hub repository at the commit that this package pins it to, and at no other.

    If only main can be had, the error says to give `load`'s `argument` the `value_for_main`.
    """
    from audex_jax.checkpoint.hub import downloads, errors

    try:
        return open_hub(hub_id, commit)
    except errors.HubError as failure:
        if isinstance(failure, errors.MissingRevisionError):
            reason = "the hub does not have it"
        elif downloads.find_cached_snapshot(hub_id, MAIN):
            reason = str(failure)
        else:
            raise  # main would fail in the same way
    raise CheckpointError(
        f"{hub_id} cannot be had at its pinned commit {commit}: {reason}. To load its main branch, "
        f'which may hold other weights, give {argument}="{value_for_main}" '
        f"(--{argument} {value_for_main})"
    )


def _log_cached_copy(hub_id: str, revision: str, commit: str, failure: CheckpointError) -> None:
    """Say that the cache stands in for the hub, with a warning if `revision` may have moved."""
    if commit.startswith(revision):
        log.info("Using the cached copy of %s: %s", hub_id, failure)
    else:
        log.warning(
            "Using the cached commit %s of %s, since its revision %s could not be checked: %s",
            commit,
            hub_id,
            revision,
            failure,
        )


def _download_notice(name: str, file: str, size: int) -> str:
    """Say what is being fetched, with its size if that explains the wait."""
    if size < 1e6:  # a mirror may list no sizes, which leaves them at 0
        return f"Downloading {file} from {name}"
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
    return f"Downloading {file} ({amount}) from {name}"


def _not_cached_error(name: str, file: str) -> CheckpointError:
    return CheckpointError(f"cannot download {name}/{file}: no network, and not cached")


def _do_nothing() -> None:
    pass
