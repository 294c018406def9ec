"""What made a stored value. It is reused only if all of that is known, and is the same now."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

PACKAGES = ("audex_jax", "eval", "modeling", "sampling")
SOURCE_SUFFIXES = (".py", ".cc", ".h")
# Those that compute, tokenize, resample or split text.
LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "tokenizers", "soxr", "sentencex", "budoux")


def _source_on_disk() -> str:
    root = Path(__file__).parents[2]
    files = (file for package in PACKAGES for file in (root / package).rglob("[!.]*"))
    digest = hashlib.sha256()
    for file in sorted(file for file in files if file.suffix in SOURCE_SUFFIXES):
        digest.update(file.read_bytes())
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
    """The version of each that is installed."""
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in packages)
    return {name: distribution.version for name, distribution in found if distribution}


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
        before, now = earlier._settings(), self._settings()  # noqa: SLF001
        for name in before | now:
            if before.get(name) != now.get(name):
                changes.append(f"{name} {before.get(name)} (now {now.get(name)})")
        return changes

    def _settings(self) -> dict[str, object]:
        names = ("dtype", "kernels", "device", "max_context")
        return {name: getattr(self, name) for name in names} | self.versions
