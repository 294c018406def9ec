"""The tensors of a checkpoint, read one at a time from safetensors files."""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from audex_jax.checkpoint.names import Shape
from audex_jax.checkpoint.repository import Repository
from audex_jax.errors import CheckpointError

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
FLOATS = ("F32", "BF16", "F16", "F64")


class Tensors(Protocol):
    @property
    def origin(self) -> str: ...

    @property
    def names(self) -> Iterable[str]: ...

    def shape(self, name: str) -> Shape: ...

    def read(self, name: str) -> np.ndarray: ...


class SafeTensors:
    """The tensors that a folder's index lists, or else those of its `model.safetensors`.

    A shard that is not in the folder is looked for in each of `siblings`. A file is fetched and
    opened only when one of its tensors is wanted.
    """

    def __init__(
        self,
        repository: Repository,
        folder: str = "",
        siblings: Iterable[str] = (),
        indexed: bool = True,
    ) -> None:
        self._repository, self._folders = repository, (folder, *siblings)
        self._handles: dict[str, Any] = {}
        self.origin = f"{repository.name}/{folder}".rstrip("/")
        index = str(PurePosixPath(folder, INDEX))
        self._shards: Mapping[str, str]
        if indexed and repository.has(index):
            weight_map = repository.config(index).section("weight_map")
            self._shards = {name: weight_map.get(name, str) for name in weight_map.fields}
        else:
            self._shards = dict.fromkeys(self._open(SINGLE_FILE).keys(), SINGLE_FILE)

    @property
    def names(self) -> Iterable[str]:
        return self._shards.keys()

    def shape(self, name: str) -> Shape:
        try:
            stored = self._open(self._shards[name]).get_slice(name)
        except SafetensorError:
            raise CheckpointError(
                f"{self.origin}: tensor {name} is missing from {self._shards[name]}"
            ) from None
        if stored.get_dtype() not in FLOATS:
            raise CheckpointError(
                f"{self.origin}: tensor {name} is {stored.get_dtype()}, not a float"
            )
        return tuple(stored.get_shape())

    def read(self, name: str) -> np.ndarray:
        return self._open(self._shards[name]).get_tensor(name)

    def _open(self, shard: str) -> Any:
        if shard not in self._handles:
            places = [str(PurePosixPath(folder, shard)) for folder in self._folders]
            path = self._repository.file(next(filter(self._repository.has, places), places[-1]))
            try:
                self._handles[shard] = safe_open(path, framework="numpy")
            except (SafetensorError, OSError) as error:
                with path.open("rb") as file:
                    is_pointer = file.read(23) == b"version https://git-lfs"
                fault = (
                    "a Git LFS pointer; run `git lfs pull`"
                    if is_pointer
                    else "truncated or damaged"
                )
                raise CheckpointError(f"{path} is {fault} ({error})") from None
        return self._handles[shard]
