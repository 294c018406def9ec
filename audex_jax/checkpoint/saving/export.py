"""A changed language model, written into a copy of the checkpoint that it came from."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from audex_jax.checkpoint.formats.safetensors_file import SafeTensorsFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.published_layout import copy_files, write_parameter
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, new_folder
from modeling.quantized import Quantized
from modeling.weights import Params

TIED_TABLES = ("embedding/weight", "codes/weight")  # those that may serve as the head too


def export(out: StrPath, repository: Repository, lm: Network, params: Params, dtype: str) -> Path:
    """Copy `repository` to the new folder `out`, with `params` in place of `lm`'s tensors."""
    if dtype not in ("auto", "float32"):
        raise InputError(
            f"an export's dtype should be auto (as published) or float32, not {dtype!r:.40}"
        )
    with new_folder(out, outside=repository.folder) as folder:
        rewriter = _ShardRewriter(lm, params, as_float32=dtype == "float32")
        rewriter.check_changes_lie_in(repository)
        copy_files(repository, folder, rewriter.rewrite)
    return Path(out).expanduser()


class _TensorUse(NamedTuple):
    """A parameter that takes values from a stored tensor."""

    path: str
    source_name: str  # the one of its `Source.names` that leads to the tensor


class _ShardRewriter:
    """Gives the tensors of each published shard, with `params` written into them."""

    def __init__(self, lm: Network, params: Params, *, as_float32: bool) -> None:
        self._lm = lm
        self._tensors = lm.open_tensors()
        self._params = flatten_dict(params, sep="/")
        self._as_float32 = as_float32

        self._uses: dict[str, list[_TensorUse]] = defaultdict(list)
        for path in lm.parameters:
            source = lm.names[path]
            for source_name in source.names:
                for name in source.stored_names(source_name):
                    self._uses[name].append(_TensorUse(path, source_name))

        # By the file's name alone, since a release may hold the same shard in two folders.
        self._names_by_location: dict[tuple[str, str], str] = {}
        for name in self._uses:
            file, name_in_file = self._tensors.place(name)
            self._names_by_location[file.name, name_in_file] = name

    def check_changes_lie_in(self, repository: Repository) -> None:
        """Refuse a changed parameter whose tensor is in another repository, which is not copied."""
        for name, uses in self._uses.items():
            file, _ = self._tensors.place(name)
            if file.is_relative_to(repository.folder):
                continue
            for path, _ in uses:
                if not isinstance(self._params[path], Quantized):
                    raise InputError(
                        f"{path} was changed, and {repository.name} has no place for it"
                    )

    def rewrite(self, file: SafeTensorsFile) -> dict[str, np.ndarray] | None:
        """All the tensors of `file`, or None if the language model has none of them."""
        lm_names = {}  # from a name in the file to the name in the language model's table
        for name_in_file in file.names:
            name = self._names_by_location.get((file.path.name, name_in_file))
            name = name or self._find_tied_table(file, name_in_file)
            if name:
                lm_names[name_in_file] = name
        if not lm_names:
            return None

        rebuilt: dict[str, np.ndarray] = {}
        for name in lm_names.values():
            if name not in rebuilt:
                rebuilt |= self._rebuild(name)
        return {
            name: rebuilt[lm_names[name]] if name in lm_names else file.read(name)
            for name in file.names
        }

    def _find_tied_table(self, file: SafeTensorsFile, name_in_file: str) -> str | None:
        """The table of which this tensor is a copy, if it is one.

        Some files repeat a tied table as the head, and other engines read that copy.
        """
        if "head/weight" in self._params or "head" not in name_in_file:
            return None
        for path in TIED_TABLES:
            if path not in self._params:
                continue
            table = self._lm.names[path].names[0]
            if self._tensors.shape(table) != file.shape(name_in_file):
                continue
            if np.array_equal(self._tensors.read(table), file.read(name_in_file)):
                return table
        return None

    def _rebuild(self, name: str) -> dict[str, np.ndarray]:
        """The tensor `name` with its new values and, if it is quantized, the other of its pair."""
        tensors: dict[str, np.ndarray] = {}
        for path, source_name in self._uses[name]:
            source = self._lm.names[path]
            for stored_name in source.stored_names(source_name):
                if stored_name in tensors:
                    continue
                tensors[stored_name] = self._tensors.read(stored_name)
                if self._as_float32 and not source.packing:
                    tensors[stored_name] = tensors[stored_name].astype(np.float32)
            value = source.part(self._params[path], source_name)
            write_parameter(tensors, source, source_name, value)
        return tensors
