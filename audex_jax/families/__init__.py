"""The families, and the models that can be named by an alias."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from audex_jax.checkpoint.hub.repository import (
    MAIN,
    Repository,
    open_hub,
    open_pinned,
    open_repository,
)
from audex_jax.checkpoint.saving.conversion import MANIFEST as CONVERSION_MANIFEST
from audex_jax.common.errors import CheckpointError, InputError
from audex_jax.common.files import StrPath
from audex_jax.common.suggestions import suggestion
from audex_jax.families.audex import Audex
from audex_jax.families.base import Family, Parts
from audex_jax.families.drama import Drama
from audex_jax.families.higgs import Higgs
from audex_jax.families.ming import Ming
from audex_jax.families.outetts import OuteTTS

ENTRY_POINTS = "audex_jax.families"

DEFAULT_MODEL = "audex-nano"
BUNDLED = Path(__file__).parent.parent / "bundled"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    """A published model that has an alias."""

    hub_id: str | None  # None if the model is in the package
    description: str
    licence: str

    @property
    def commit(self) -> str | None:
        return PINNED_COMMITS.get(self.hub_id or "")


RELEASES = {
    DEFAULT_MODEL: Release(None, "a small robotic voice for trying the tools", "Apache-2.0"),
    "audex-2b": Release("nvidia/Nemotron-Labs-Audex-2B", "dense", "NVIDIA, non-commercial"),
    "audex-30b": Release(
        "nvidia/Nemotron-Labs-Audex-30B-A3B", "Mamba-2, attention and MoE", "NVIDIA, non-commercial"
    ),
    "outetts-0.6b": Release("OuteAI/OuteTTS-1.0-0.6B", "Qwen3, clones voices", "Apache-2.0"),
    "outetts-1b": Release("OuteAI/Llama-OuteTTS-1.0-1B", "Llama, clones voices", "CC-BY-NC-SA-4.0"),
    "higgs-4b": Release(
        "bosonai/higgs-tts-3-4b", "Qwen3, clones voices, control tags", "Boson, non-commercial"
    ),
    "ming-0.5b": Release("inclusionAI/Ming-omni-tts-0.5B", "flow matching, dense", "Apache-2.0"),
    "ming-16.8b": Release(
        "inclusionAI/Ming-omni-tts-16.8B-A3B", "flow matching, MoE", "Apache-2.0"
    ),
    "drama-3": Release(
        "fishaudio/drama-3", "DeltaNet and MoE, FP8 experts", "Fish Audio Community"
    ),
    "drama-3-int4": Release(
        "fishaudio/drama-3-int4", "GPTQ, from before drama-3's retraining", "Fish Audio Community"
    ),
    "drama-3-q4": Release(
        "apiplant/drama-q4", "a community conversion to int4", "Fish Audio Community"
    ),
}
# What an alias loads. The others follow `main`.
PINNED_COMMITS = {
    "nvidia/Nemotron-Labs-Audex-2B": "d43e996bab673833ffb56dcfcc5b658f229f7343",
    "nvidia/Nemotron-Labs-Audex-30B-A3B": "00f0afa02e8ec0a9afc88221e456a02591bfca4c",
    "OuteAI/OuteTTS-1.0-0.6B": "e7bcd87b0ca47fd8c46317c8f745a5e4e19c7b5c",
    "OuteAI/Llama-OuteTTS-1.0-1B": "f445d0d301c7fc9e47fd545eb9f9d2912afe7a77",
    "bosonai/higgs-tts-3-4b": "7556c17e05201fccd9c8cc120bc216dcc7b5d561",
    "fishaudio/drama-3": "78e5ab79e49aa9a25abe8799eff2c4d73a1c3216",
    "fishaudio/drama-3-int4": "a6f588691a13b6607cb09f9800556487ab7aa0fe",
}


_registered: dict[str, type[Family[Any]]] = {
    family.name: family for family in (OuteTTS, Ming, Higgs, Drama, Audex)
}


def register_family(family: type[Family[Any]]) -> type[Family[Any]]:
    """Let `load` open the checkpoints that `family`, a subclass of `Family`, recognises.

    It serves as a class decorator. A family that is defined again, as in a notebook, replaces
    the one of its name. A package can instead name its class in the entry points of the group
    `audex_jax.families`.
    """
    if not (isinstance(family, type) and issubclass(family, Family) and hasattr(family, "name")):
        raise InputError(f"a family is a subclass of Family with a name, not {family!r:.60}")
    _registered[family.name] = family
    return family


def _families() -> Iterator[type[Family[Any]]]:
    """Yield the registered families, the latest first, and only then import other packages'."""
    yield from reversed(list(_registered.values()))
    for entry in entry_points(group=ENTRY_POINTS):
        yield register_family(entry.load())


def find_model(source: StrPath, revision: str | None = None) -> Repository:
    """Return the files of `source`, which is tried as an alias, a folder and a hub id."""
    if isinstance(source, str) and source in RELEASES:
        return _open_alias(source, revision)
    if isinstance(source, str) and "/" not in source and not Path(source).expanduser().exists():
        hint = suggestion(source, RELEASES) or "; `audex-jax models` lists them"
        raise CheckpointError(f"{source!r} is not a folder, a hub id or a known model{hint}")
    return open_repository(source, revision)


def _open_alias(alias: str, revision: str | None) -> Repository:
    """Open the release of that name, whatever folders the working directory has."""
    if any(Path(alias, file).is_file() for file in ("config.json", CONVERSION_MANIFEST)):
        log.warning("%s is an alias; to load the folder of that name, give ./%s", alias, alias)
    release = RELEASES[alias]
    if release.hub_id is None:
        if revision is not None:
            raise CheckpointError(f"revision is for hub ids, and {alias} is in the package")
        return Repository(BUNDLED / alias, alias)
    if release.commit and not revision:
        return open_pinned(release.hub_id, release.commit, "revision", MAIN)
    return open_hub(release.hub_id, revision)


def open_family(repository: Repository, parts: Parts | None = None) -> Family[Any]:
    """Open `repository` with the family that recognises it."""
    parts = parts or Parts()
    requested = [name for name in ("codec", "experts") if getattr(parts, name) is not None]
    for family in _families():
        if family.recognises(repository):
            if refused := [name for name in requested if name not in family.parts]:
                raise InputError(f"{repository.name} does not support {refused[0]}: it has its own")
            return family.open(repository, parts)
    model_type = repository.config().fields.get("model_type")
    raise CheckpointError(
        f"{repository.name} (model_type {model_type!r:.60}) is not the top folder of a model of a "
        f"known family: {', '.join(sorted(_registered))}"
    )
