"""A changed language model, written into a copy of the checkpoint that it came from."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict

from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.published_layout import copy_files, write_parameter
from audex_jax.checkpoint.tensors import SafeTensorsFile
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, new_folder
from modeling.quantized import Quantized
from modeling.weights import Params

TIED = ("embedding/weight", "codes/weight")


class _Export:
    def __init__(self, lm: Network, params: Params, widens: bool) -> None:
        self._lm, self._tensors, self._widens = lm, lm.open_tensors(), widens
        self._params = flatten_dict(params, sep="/")
        # For each stored tensor, the parameters in it: their paths, and their names for it.
        self._contents: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for path in lm.parameters:
            source = lm.names[path]
            for name in source.names:
                for stored in source.stored_names(name):
                    self._contents[stored].append((path, name))
        # By the file's name alone, since a release may hold the same shard in two folders.
        places = {name: self._tensors.place(name) for name in self._contents}
        self._names = {(file.name, own): name for name, (file, own) in places.items()}
        self.files = {
            path: places[name][0] for name, parts in self._contents.items() for path, _ in parts
        }

    def __call__(self, file: SafeTensorsFile) -> dict[str, np.ndarray] | None:
        names = {
            own: self._names.get((file.path.name, own)) or self._original(file, own)
            for own in file.names
        }
        if not any(names.values()):
            return None
        rebuilt: dict[str, np.ndarray] = {}
        for name in filter(None, names.values()):
            if name not in rebuilt:
                rebuilt |= self._rebuilt(name)
        return {own: rebuilt[name] if name else file.read(own) for own, name in names.items()}

    def _original(self, file: SafeTensorsFile, own: str) -> str | None:
        """Some files repeat a tied table as the head, and other engines read that copy."""
        if "head/weight" in self._params or "head" not in own:
            return None
        for name in (self._lm.names[path].names[0] for path in TIED if path in self._params):
            is_alike = self._tensors.shape(name) == tuple(file.handle.get_slice(own).get_shape())
            if is_alike and np.array_equal(self._tensors.read(name), file.read(own)):
                return name
        return None

    def _rebuilt(self, stored: str) -> dict[str, np.ndarray]:
        """The tensor `stored` and, if it is quantized, the other of its pair."""
        tensors: dict[str, np.ndarray] = {}
        for path, name in self._contents[stored]:
            source = self._lm.names[path]
            widens = self._widens and not source.packing
            for part in set(source.stored_names(name)) - set(tensors):
                published = self._tensors.read(part)
                tensors[part] = published.astype(np.float32) if widens else published
            write_parameter(tensors, source, name, source.part(self._params[path], name))
        return tensors


def export(out: StrPath, repository: Repository, lm: Network, params: Params, dtype: str) -> Path:
    if dtype not in ("auto", "float32"):
        raise InputError(
            f"an export's dtype should be auto (as published) or float32, not {dtype!r:.40}"
        )
    with new_folder(out, outside=repository.folder) as folder:
        rewrite, flat = _Export(lm, params, dtype == "float32"), flatten_dict(params, sep="/")
        for path, file in rewrite.files.items():
            if not file.is_relative_to(repository.folder) and not isinstance(flat[path], Quantized):
                raise InputError(f"{path} was changed, and {repository.name} has no place for it")
        copy_files(repository, folder, rewrite)
    return Path(out).expanduser()
