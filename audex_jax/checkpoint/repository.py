"""A model's files, in a folder or on the hub. Hub files are downloaded when first asked for."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from audex_jax.checkpoint.config_file import ConfigFile
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import StrPath

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_TIMEOUT_SECONDS = 15
TOP_FILES = ("config.json", "drama.json", "converted.json")  # every model has one of these

log = logging.getLogger(__name__)


class Repository:
    """A local folder."""

    def __init__(self, folder: Path, name: str, revision: str | None = None) -> None:
        self.folder, self.name, self.revision = folder, name, revision

    def has(self, file: str) -> bool:
        return self.is_at_hand(file)

    def file(self, file: str) -> Path:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"{self.name} refers to {file}, which is outside it")
        if not self.has(file):
            raise CheckpointError(f"{self.name} has no file {file}")
        return self.folder / file

    def files(self) -> list[str]:
        paths = (
            Path(top, name)
            for top, _, names in os.walk(self.folder, followlinks=True)
            for name in names
        )
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def config(self, file: str = "config.json") -> ConfigFile:
        return ConfigFile.read(self.file(file))

    @property
    def model_type(self) -> object:
        """What the top config says, if there is one."""
        return self.config().fields.get("model_type") if self.has("config.json") else None

    @cached_property
    def fingerprint(self) -> str:
        """The commit, or else a digest of every file."""
        if self.revision:
            return self.revision
        whole = hashlib.sha256()
        for name in (own for own in self.files() if not own.startswith(".")):
            with self.file(name).open("rb") as file:
                whole.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()

    def size(self, file: str) -> int:
        return self.file(file).stat().st_size

    def is_at_hand(self, file: str) -> bool:
        return (self.folder / file).is_file()


class CachedRepository(Repository):
    """What has been downloaded of a hub repository that is now out of reach."""

    def file(self, file: str) -> Path:
        if not self.has(file):
            raise CheckpointError(f"cannot download {self.name}/{file}: no network, and not cached")
        return super().file(file)


class HubRepository(Repository):
    """A hub repository at one commit, whose folder in the cache fills as files are needed."""

    def __init__(self, folder: Path, name: str, files: Iterable[str]) -> None:
        super().__init__(folder, name, revision=folder.name)
        self._files = frozenset(files)

    def has(self, file: str) -> bool:
        return file in self._files

    def files(self) -> list[str]:
        return sorted(self._files)

    def file(self, file: str) -> Path:
        path = super().file(file)
        return path if path.is_file() else _download(self.name, file, self.revision)

    def size(self, file: str) -> int:
        import huggingface_hub as hub

        if self.is_at_hand(file) or not self.has(file):
            return super().size(file)
        try:
            url = hub.hf_hub_url(self.name, file, revision=self.revision)
            return hub.get_hf_file_metadata(url).size or 0
        except Exception as error:
            raise _hub_error(self.name, error) from None


def open_repository(source: StrPath, revision: str | None = None) -> Repository:
    """A folder if there is one of that name, or else a hub id."""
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
    return _open_hub(source, revision)


def _open_hub(name: str, revision: str | None) -> Repository:
    import huggingface_hub as hub  # slow to import, and a local model never needs it

    try:
        # One request and no retries, so that a missing network is reported at once.
        info = hub.model_info(name, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # each HTTP client that the hub library has used raises its own
        kept = (hub.try_to_load_from_cache(name, file, revision=revision) for file in TOP_FILES)
        if not (cached := next((path for path in kept if isinstance(path, str)), None)):
            raise _hub_error(name, error) from None
        log.info("The hub cannot be reached; using the cached copy of %s", name)
        folder = Path(cached).parent
        return CachedRepository(folder, name, folder.name)
    files = [file.rfilename for file in info.siblings or ()]
    # Fetching by the revision's name records it in the cache, for use without a network.
    first = next(filter(files.__contains__, TOP_FILES), TOP_FILES[0])
    return HubRepository(_download(name, first, revision).parent, name, files)


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise _hub_error(f"{name}/{file}", error) from None


def _hub_error(what: str, error: BaseException) -> CheckpointError:
    causes = (error, error.__cause__)
    responses = (getattr(cause, "response", None) for cause in causes)
    status = next((response.status_code for response in responses if response is not None), None)
    if status in (401, 403, 404):
        return CheckpointError(
            f"{what} is not a folder, and the hub answers {status}: check the name and revision, "
            "or accept the model's licence and run `hf auth login`"
        )
    reason = str(error).partition("\n")[0] or type(error).__name__
    return CheckpointError(
        f"cannot download {what}: no network, or the hub is unreachable ({reason})"
    )
