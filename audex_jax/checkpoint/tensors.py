"""The tensors of a checkpoint, read one at a time from safetensors files."""

import json
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.loading.host_arrays import allocate
from audex_jax.checkpoint.names import Shape
from audex_jax.common.errors import CheckpointError

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
FLOATS, FP8 = ("F32", "BF16", "F16", "F64"), "F8_E4M3"
TYPES: dict[str, Any] = {
    **{"BF16": ml_dtypes.bfloat16, FP8: ml_dtypes.float8_e4m3fn, "BOOL": np.bool_},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Tensors(Protocol):
    @property
    def origin(self) -> str: ...

    @property
    def names(self) -> Collection[str]: ...

    def shape(self, name: str) -> Shape: ...

    def kind(self, name: str) -> str:
        """The element type, as safetensors names it."""

    def read(self, name: str) -> np.ndarray: ...

    def place(self, name: str) -> tuple[Path, str]:
        """The tensor's file, and its name there."""


class SafeTensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.handle = safe_open(path, framework="numpy")
        except (SafetensorError, OSError) as error:
            with path.open("rb") as file:
                is_pointer = file.read(23) == b"version https://git-lfs"
            fault = (
                "a Git LFS pointer; run `git lfs pull`" if is_pointer else "truncated or damaged"
            )
            raise CheckpointError(f"{path} is {fault} ({error})") from None

    @property
    def names(self) -> list[str]:
        return list(self.handle.keys())

    def read(self, name: str) -> np.ndarray:
        # The library has checked the offsets. Its own reader maps the file, which would count
        # against the process's memory, and cannot give NumPy FP8.
        offset, shape, dtype = self._entry(name)
        values = allocate(shape, dtype)
        with self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise CheckpointError(f"{self.path} was truncated while it was being read")
        return values

    def mapped(self, name: str) -> np.ndarray:
        """The tensor, of which only what is used gets read."""
        offset, shape, dtype = self._entry(name)
        return np.asarray(np.memmap(self.path, dtype, "r", offset, shape or 1)).reshape(shape)

    def _entry(self, name: str) -> tuple[int, Shape, Any]:
        start, header = self._header
        if (kind := header[name]["dtype"]) not in TYPES:
            raise CheckpointError(f"{self.path}: tensor {name} is of the unknown type {kind}")
        return start + header[name]["data_offsets"][0], tuple(header[name]["shape"]), TYPES[kind]

    @cached_property
    def _header(self) -> tuple[int, Any]:
        with self.path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return 8 + size, json.loads(file.read(size))


class SafeTensors:
    """The tensors of `file`, or those that a folder's index lists, or of its `model.safetensors`.

    A shard that is not in the folder is looked for in each of `siblings`. A shard is fetched and
    opened only when one of its tensors is wanted.
    """

    def __init__(
        self,
        repository: Repository,
        folder: str = "",
        siblings: Iterable[str] = (),
        file: str | None = None,
    ) -> None:
        self._repository, self._folders = repository, (folder, *siblings)
        self._files: dict[str, SafeTensorsFile] = {}
        self.origin = str(PurePosixPath(repository.name, folder, file or ""))
        index = str(PurePosixPath(folder, INDEX))
        self._shards: Mapping[str, str]
        if file is None and repository.has(index):
            weight_map = repository.config(index).section("weight_map")
            self._shards = {name: weight_map.get(name, str) for name in weight_map.fields}
        else:
            file = file or SINGLE_FILE
            self._shards = dict.fromkeys(self._open(file).names, file)

    @property
    def names(self) -> Collection[str]:
        return self._shards.keys()

    def shape(self, name: str) -> Shape:
        return tuple(self._entry(name).get_shape())

    def kind(self, name: str) -> str:
        return self._entry(name).get_dtype()

    def read(self, name: str) -> np.ndarray:
        return self._open(self._shards[name]).read(name)

    def mapped(self, name: str) -> np.ndarray:
        return self._open(self._shards[name]).mapped(name)

    def place(self, name: str) -> tuple[Path, str]:
        return self._open(self._shards[name]).path, name

    def check_room(self, names: Iterable[str]) -> None:
        """Fail now if the disk cannot hold all the shards of these tensors."""
        shards = {self._shards[name] for name in names if name in self._shards}
        self._repository.check_room(map(self._file_of, shards))

    def _entry(self, name: str) -> Any:
        try:
            return self._open(self._shards[name]).handle.get_slice(name)
        except SafetensorError:
            raise CheckpointError(
                f"{self.origin}: tensor {name} is missing from {self._shards[name]}"
            ) from None

    def _open(self, shard: str) -> SafeTensorsFile:
        if shard not in self._files:
            self._files[shard] = SafeTensorsFile(self._repository.file(self._file_of(shard)))
        return self._files[shard]

    def _file_of(self, shard: str) -> str:
        places = [str(PurePosixPath(folder, shard)) for folder in self._folders]
        return next(filter(self._repository.has, places), places[-1])


class Combined:
    """Several sets of tensors as one, in which `part/name` is the tensor `name` of that part."""

    def __init__(self, origin: str, parts: Mapping[str, Tensors]) -> None:
        self.origin = origin
        self._places = {
            f"{key}/{name}": (part, name) for key, part in parts.items() for name in part.names
        }

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def shape(self, name: str) -> Shape:
        part, own = self._places[name]
        return part.shape(own)

    def kind(self, name: str) -> str:
        part, own = self._places[name]
        return part.kind(own)

    def read(self, name: str) -> np.ndarray:
        part, own = self._places[name]
        return part.read(own)

    def place(self, name: str) -> tuple[Path, str]:
        part, own = self._places[name]
        return part.place(own)
