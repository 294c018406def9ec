"""A converted model: the language model in orbax, beside the rest of its published files."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams, write_orbax_params
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.published_layout import copy_files
from audex_jax.checkpoint.tensors import SafeTensorsFile
from audex_jax.common.files import StrPath, check_format, new_folder, write_json
from modeling.weights import Params

FORMAT = 1
MANIFEST, LM, FILES, CODEC = "converted.json", "lm", "files", "codec"


@dataclass(frozen=True)
class Conversion:
    files: Repository
    lm: OrbaxParams
    codec: StrPath | None
    experts: StrPath | None
    mesh: dict[str, int] | None


def open_conversion(repository: Repository) -> Conversion | None:
    if not repository.has(MANIFEST):
        return None
    manifest = repository.config(MANIFEST)
    check_format(manifest.fields, FORMAT, manifest.origin, "a converted model")
    repository.check_room(repository.files())
    for file in repository.files():  # from a hub, all of it is needed
        repository.file(file)
    folder, codec = repository.folder, manifest.get("codec", str, "")
    is_copied = codec.split("/")[0] == CODEC and (folder / CODEC).is_dir()
    return Conversion(
        Repository(folder / FILES, repository.name, repository.revision),
        OrbaxParams(folder / LM),
        folder / codec if is_copied else codec or None,
        manifest.get("experts", str, "") or None,
        manifest.get("mesh", dict, {}) or None,
    )


def write_conversion(
    out: StrPath,
    repository: Repository,
    lm: Network | None,
    params: Params,
    codec: StrPath | None,
    experts: StrPath | None,
    mesh: dict[str, int] | None,
) -> Path:
    """`lm` says which tensors `params` replaces; with None, the repository has none of them."""
    tensors = lm and lm.open_tensors()
    places = map(tensors.place, lm.stored_shapes()) if lm and tensors else ()
    replaced = {(file.name, name) for file, name in places}

    def without_replaced(file: SafeTensorsFile) -> dict[str, Any] | None:
        kept = [name for name in file.names if (file.path.name, name) not in replaced]
        return None if kept == file.names else {name: file.read(name) for name in kept}

    with new_folder(out, outside=repository.folder) as folder:
        copy_files(repository, folder / FILES, without_replaced)
        write_orbax_params(folder / LM, params)
        fields = {"format": FORMAT, "source": repository.name, "revision": repository.revision}
        parts = {"codec": codec and _kept_codec(codec, folder), "experts": experts and str(experts)}
        write_json(folder / MANIFEST, fields | parts | {"mesh": mesh})
    return Path(out).expanduser()


def _kept_codec(codec: StrPath, folder: Path) -> str:
    """A codec on this machine is copied, so that the folder can move. A hub id stays as it is."""
    source = Path(codec).expanduser()
    if source.is_dir():
        copy_files(Repository(source, source.name), folder / CODEC)
        return CODEC
    if source.is_file():
        (folder / CODEC).mkdir()
        shutil.copyfile(source, folder / CODEC / source.name)
        return f"{CODEC}/{source.name}"
    return os.fspath(codec)
