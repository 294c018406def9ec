"""A checkpoint's tensors by name, whichever files hold them."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Protocol

import numpy as np

from audex_jax.checkpoint.formats.safetensors_file import SafeTensorsFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import Shape
from audex_jax.common.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


class Tensors(Protocol):
    """Named tensors that are read one at a time."""

    @property
    def origin(self) -> str:
        """What an error calls these tensors."""

    @property
    def names(self) -> Collection[str]: ...

    def shape(self, name: str) -> Shape: ...

    def kind(self, name: str) -> str:
        """The element type, as safetensors names it."""

    def read(self, name: str) -> np.ndarray: ...

    def place(self, name: str) -> tuple[Path, str]:
        """The tensor's file, and its name there."""


class SafeTensors:
    """The tensors of `file`, or those that a folder's index lists, or of its `model.safetensors`.

    A shard that is not in the folder is looked for in each of `siblings`. A shard is fetched and
    opened only when one of its tensors is needed.
    """

    def __init__(
        self,
        repository: Repository,
        folder: str = "",
        siblings: Iterable[str] = (),
        file: str | None = None,
    ) -> None:
        self.origin = str(PurePosixPath(repository.name, folder, file or ""))
        self._repository = repository
        self._folders = (folder, *siblings)
        self._open_shards: dict[str, SafeTensorsFile] = {}
        self._weight_map = self._read_weight_map(folder, file)

    @property
    def names(self) -> Collection[str]:
        return self._weight_map.keys()

    def shape(self, name: str) -> Shape:
        return self._shard_with(name).shape(name)

    def kind(self, name: str) -> str:
        return self._shard_with(name).kind(name)

    def read(self, name: str) -> np.ndarray:
        return self._shard_with(name).read(name)

    def memory_map(self, name: str) -> np.ndarray:
        """The tensor as a view of its file, of which only what is used gets read."""
        return self._shard_with(name).memory_map(name)

    def place(self, name: str) -> tuple[Path, str]:
        return self._open_shard(self._weight_map[name]).path, name

    def check_room(self, names: Iterable[str]) -> None:
        """Fail now if the disk cannot hold all the shards of these tensors."""
        shards = {self._weight_map[name] for name in names if name in self._weight_map}
        self._repository.check_room([self._find_shard(shard) for shard in shards])

    def _read_weight_map(self, folder: str, file: str | None) -> dict[str, str]:
        """The name of the shard that holds each tensor."""
        index = str(PurePosixPath(folder, INDEX))
        if file is None and self._repository.has(index):
            weight_map = self._repository.config(index).section("weight_map")
            return {name: weight_map.get(name, str) for name in weight_map.fields}
        only_shard = file or SINGLE_FILE
        return dict.fromkeys(self._open_shard(only_shard).names, only_shard)

    def _shard_with(self, name: str) -> SafeTensorsFile:
        shard = self._weight_map[name]
        file = self._open_shard(shard)
        if not file.has(name):
            raise CheckpointError(f"{self.origin}: tensor {name} is missing from {shard}")
        return file

    def _open_shard(self, shard: str) -> SafeTensorsFile:
        if shard not in self._open_shards:
            path = self._repository.file(self._find_shard(shard))
            self._open_shards[shard] = SafeTensorsFile(path)
        return self._open_shards[shard]

    def _find_shard(self, shard: str) -> str:
        """The shard's path in the first folder that has it, or else in the last, for the error."""
        candidates = [str(PurePosixPath(folder, shard)) for folder in self._folders]
        for candidate in candidates:
            if self._repository.has(candidate):
                return candidate
        return candidates[-1]


class CombinedTensors:
    """Several sets of tensors as one, in which `part/name` is the tensor `name` of that part."""

    def __init__(self, origin: str, parts: Mapping[str, Tensors]) -> None:
        self.origin = origin
        self._owners: dict[str, tuple[Tensors, str]] = {}
        for prefix, part in parts.items():
            for inner_name in part.names:
                self._owners[f"{prefix}/{inner_name}"] = (part, inner_name)

    @property
    def names(self) -> Collection[str]:
        return self._owners.keys()

    def shape(self, name: str) -> Shape:
        part, inner_name = self._owners[name]
        return part.shape(inner_name)

    def kind(self, name: str) -> str:
        part, inner_name = self._owners[name]
        return part.kind(inner_name)

    def read(self, name: str) -> np.ndarray:
        part, inner_name = self._owners[name]
        return part.read(inner_name)

    def place(self, name: str) -> tuple[Path, str]:
        part, inner_name = self._owners[name]
        return part.place(inner_name)
