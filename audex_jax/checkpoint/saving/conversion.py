"""A converted model: the language model in orbax, beside the rest of its published files."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams, write_orbax_params
from audex_jax.checkpoint.formats.safetensors_file import SafeTensorsFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.published_layout import copy_files
from audex_jax.common.files import StrPath, check_format, new_folder, write_json
from modeling.weights import Params

FORMAT = 1
MANIFEST = "converted.json"
LM_FOLDER = "lm"
FILES_FOLDER = "files"
CODEC_FOLDER = "codec"


@dataclass(frozen=True)
class Conversion:
    """An opened converted model, with the arguments of `load` that it was made with."""

    files: Repository  # the published files, without the language model's tensors
    lm: OrbaxParams
    codec: StrPath | None
    experts: StrPath | None
    mesh: dict[str, int] | None
    fingerprint: str | None  # of the weights that were converted, as the base of a LoRA


def open_conversion(repository: Repository) -> Conversion | None:
    """Open `repository` as a converted model, or return None if it is not one."""
    if not repository.has(MANIFEST):
        return None
    manifest = repository.config(MANIFEST)
    check_format(manifest.fields, FORMAT, manifest.origin, "a converted model")
    repository.check_room(repository.files())
    for file in repository.files():  # from a hub, all of it is needed
        repository.file(file)
    folder = repository.folder
    return Conversion(
        files=Repository(folder / FILES_FOLDER, repository.name, repository.revision),
        lm=OrbaxParams(folder / LM_FOLDER),
        codec=_resolve_codec(manifest.get("codec", str, ""), folder),
        experts=manifest.get("experts", str, "") or None,
        mesh=manifest.get("mesh", dict, {}) or None,
        fingerprint=manifest.get("fingerprint", str, "") or None,
    )


def write_conversion(
    out: StrPath,
    repository: Repository,
    lm: Network | None,
    params: Params,
    codec: StrPath | None,
    experts: StrPath | None,
    mesh: dict[str, int] | None,
    fingerprint: str | None,
) -> Path:
    """Write `params` and the other files of `repository` to the new folder `out`.

    `lm` says which tensors `params` replaces. With None, the repository has none of them.
    """
    replaced = _tensor_locations(lm) if lm else set()

    def drop_replaced(file: SafeTensorsFile) -> dict[str, np.ndarray] | None:
        remaining = [name for name in file.names if (file.path.name, name) not in replaced]
        if remaining == file.names:
            return None
        return {name: file.read(name) for name in remaining}

    with new_folder(out, outside=repository.folder) as folder:
        copy_files(repository, folder / FILES_FOLDER, drop_replaced)
        write_orbax_params(folder / LM_FOLDER, params)
        manifest = {
            "format": FORMAT,
            "source": repository.name,
            "revision": repository.revision,
            "codec": _copy_local_codec(codec, folder) if codec else None,
            "experts": str(experts) if experts else None,
            "mesh": mesh,
            "fingerprint": fingerprint,
        }
        write_json(folder / MANIFEST, manifest)
    return Path(out).expanduser()


def _tensor_locations(network: Network) -> set[tuple[str, str]]:
    """For each of the network's tensors, the name of its file and its name there."""
    tensors = network.open_tensors()
    locations = [tensors.place(name) for name in network.stored_shapes()]
    return {(file.name, name) for file, name in locations}


def _copy_local_codec(codec: StrPath, folder: Path) -> str:
    """Copy a codec on this machine into `folder`, so that the folder can move.

    Returns the codec's entry in the manifest. A hub id stays as it is.
    """
    source = Path(codec).expanduser()
    if source.is_dir():
        copy_files(Repository(source, source.name), folder / CODEC_FOLDER)
        return CODEC_FOLDER
    if source.is_file():
        (folder / CODEC_FOLDER).mkdir()
        shutil.copyfile(source, folder / CODEC_FOLDER / source.name)
        return f"{CODEC_FOLDER}/{source.name}"
    return os.fspath(codec)


def _resolve_codec(entry: str, folder: Path) -> StrPath | None:
    """The codec that a manifest's entry names: a copy in `folder`, a hub id, or none."""
    is_copy = entry.split("/")[0] == CODEC_FOLDER and (folder / CODEC_FOLDER).is_dir()
    if is_copy:
        return folder / entry
    return entry or None
