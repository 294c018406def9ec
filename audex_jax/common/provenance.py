"""What made a stored value. It is reused only if all of that is known, and is the same now."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

PACKAGES = ("audex_jax", "eval", "modeling", "sampling")
SOURCE_SUFFIXES = (".py", ".cc", ".h")
# Those that compute, tokenize, resample or split text.
LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "tokenizers", "soxr", "sentencex", "budoux")


class _SourceFile(NamedTuple):
    """A file, with the two facts from which Python itself tells that a module has been edited."""

    path: Path
    modified_ns: int
    size: int


def _source_on_disk() -> str:
    """A digest of the packages' source files as they are at this moment."""
    root = Path(__file__).parents[2]
    files = []
    for package in PACKAGES:
        for path in (root / package).rglob("[!.]*"):
            if path.suffix in SOURCE_SUFFIXES:
                status = path.stat()
                files.append(_SourceFile(path, status.st_mtime_ns, status.st_size))
    return _digest_files(tuple(sorted(files)))


@lru_cache(maxsize=1)  # so that the files are read again only after one has changed
def _digest_files(files: tuple[_SourceFile, ...]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.path.read_bytes())
    return digest.hexdigest()[:16]


_SOURCE_AT_IMPORT = _source_on_disk()


def source_digest() -> str:
    """A digest of the code that is running."""
    on_disk = _source_on_disk()
    if on_disk == _SOURCE_AT_IMPORT:
        return on_disk
    # A notebook may or may not have reloaded the edited files, so this is neither version.
    return f"{_SOURCE_AT_IMPORT}+{on_disk}"


def installed(packages: Sequence[str]) -> dict[str, str]:
    """The version of each of `packages` that is installed."""
    versions = {}
    for name in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@cache  # an upgrade does not reach a process that has already imported them
def library_versions() -> dict[str, str]:
    return installed(LIBRARIES)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The maker of a value, and the circumstances in which it ran."""

    name: str
    fingerprint: str | None = None  # of its weights, config and hooks
    # The user's functions and objects that took part, each with its revision if it has one.
    revisions: dict[str, str | None] = field(default_factory=dict)

    source: str = field(default_factory=source_digest)
    versions: dict[str, str] = field(default_factory=library_versions)
    dtype: str | None = None
    kernels: str | None = None
    device: str | None = None
    max_context: int | None = None

    @property
    def unknowns(self) -> list[str]:
        """What took part without a revision, and so may give other results next time."""
        return [name for name, revision in self.revisions.items() if revision is None]

    def changes_since(self, earlier: "Provenance | None") -> list[str]:
        """How the circumstances of `earlier` differ from these, in words."""
        if earlier is None:
            return ["an earlier release, which did not record what made them"]
        changes = ["other source code"] if earlier.source != self.source else []
        before = _circumstances(earlier)
        now = _circumstances(self)
        for name in before | now:
            if before.get(name) != now.get(name):
                changes.append(f"{name} {before.get(name)} (now {now.get(name)})")
        return changes


def _circumstances(provenance: Provenance) -> dict[str, object]:
    """The settings and library versions that a change is reported by, each under its name."""
    return {
        "dtype": provenance.dtype,
        "kernels": provenance.kernels,
        "device": provenance.device,
        "max_context": provenance.max_context,
        **provenance.versions,
    }
