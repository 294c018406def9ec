"""Reading one safetensors file."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from audex_jax.checkpoint.loading.host_arrays import allocate
from audex_jax.checkpoint.names import Shape
from audex_jax.common.errors import CheckpointError

FP8 = "F8_E4M3"
FLOATS = ("F32", "BF16", "F16", "F64")
# From safetensors' name for an element type to NumPy's.
TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    FP8: ml_dtypes.float8_e4m3fn,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
HEADER_LENGTH_BYTES = 8
GIT_LFS_POINTER = b"version https://git-lfs"


class _Extent(NamedTuple):
    """Where a tensor's bytes start in its file, and how to interpret them."""

    offset: int
    shape: Shape
    dtype: Any


class SafeTensorsFile:
    """The tensors of one file.

    The library validates the header and its offsets, and the values are read here. The library's
    reader maps the file, which would count against the process's memory, and cannot give NumPy FP8.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._handle = safe_open(path, framework="numpy")
        except (SafetensorError, OSError) as error:
            with path.open("rb") as file:
                is_pointer = file.read(len(GIT_LFS_POINTER)) == GIT_LFS_POINTER
            if is_pointer:
                problem = "a Git LFS pointer; run `git lfs pull`"
            else:
                problem = "truncated or damaged"
            raise CheckpointError(f"{path} is {problem} ({error})") from None

    @property
    def names(self) -> list[str]:
        return list(self._handle.keys())

    @property
    def metadata(self) -> dict[str, str] | None:
        return self._handle.metadata()

    def has(self, name: str) -> bool:
        try:
            self._handle.get_slice(name)
        except SafetensorError:
            return False
        return True

    def shape(self, name: str) -> Shape:
        return tuple(self._handle.get_slice(name).get_shape())

    def kind(self, name: str) -> str:
        """The element type, as safetensors names it."""
        return self._handle.get_slice(name).get_dtype()

    def read(self, name: str) -> np.ndarray:
        offset, shape, dtype = self._extent(name)
        values = allocate(shape, dtype)
        with self.path.open("rb") as file:
            file.seek(offset)
            bytes_read = file.readinto(values.reshape(-1).view(np.uint8).data)
        if bytes_read != values.nbytes:
            raise CheckpointError(f"{self.path} was truncated while it was being read")
        return values

    def memory_map(self, name: str) -> np.ndarray:
        """The tensor as a view of the file, of which only what is used gets read."""
        offset, shape, dtype = self._extent(name)
        view = np.memmap(self.path, dtype, mode="r", offset=offset, shape=shape or 1)
        return np.asarray(view).reshape(shape)

    def _extent(self, name: str) -> _Extent:
        data_start, header = self._header
        entry = header[name]
        kind = entry["dtype"]
        if kind not in TYPES:
            raise CheckpointError(f"{self.path}: tensor {name} is of the unknown type {kind}")
        return _Extent(data_start + entry["data_offsets"][0], tuple(entry["shape"]), TYPES[kind])

    @cached_property
    def _header(self) -> tuple[int, Any]:
        """The offset at which the values start, and the JSON header before it."""
        with self.path.open("rb") as file:
            length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
            return HEADER_LENGTH_BYTES + length, json.loads(file.read(length))
