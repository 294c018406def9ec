"""A changed language model, written into a copy of the checkpoint that it came from."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from audex_jax.checkpoint.formats.safetensors_file import SafeTensorsFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.loading.parameters import ReadTensor, read_parameter
from audex_jax.checkpoint.saving.base_weights import EMBEDDING_TABLES, BaseWeights
from audex_jax.checkpoint.saving.published_layout import (
    as_float32,
    copy_files,
    declare_float32,
    write_parameter,
)
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, new_folder
from modeling.adapters import Adapted, Rounding
from modeling.quantized import Quantized
from modeling.weights import MATRIX, Params

log = logging.getLogger(__name__)

DTYPES = ("auto", "float32")
CACHED_PARAMETERS = 4  # the tensors of a layer's three stacks of experts take turns in a file
ADVICE = (
    "keep the adapter apart, as it is or in PEFT's format, "
    "or train only matrices that this release stores as floats"
)


class _TensorUse(NamedTuple):
    """A parameter that takes values from a stored tensor."""

    path: str
    source_name: str  # the one of its `Source.names` that leads to the tensor


class Exporter:
    """Writes `params`, which were loaded from `base`, into the published files of `repository`."""

    def __init__(self, repository: Repository, base: BaseWeights, params: Params) -> None:
        self._repository = repository
        self._base = base
        self._lm = base.network
        self._tensors = self._lm.open_tensors()
        self._params = flatten_dict(params, sep="/")
        self._new_value = lru_cache(CACHED_PARAMETERS)(self._find_new_value)

        self._uses: dict[str, list[_TensorUse]] = defaultdict(list)
        for path in self._lm.parameters:
            source = self._lm.names[path]
            for source_name in source.names:
                for name in source.stored_names(source_name):
                    self._uses[name].append(_TensorUse(path, source_name))

        # By the file's name alone, since a release may hold the same shard in two folders.
        self._names_by_location: dict[tuple[str, str], str] = {}
        for name in self._uses:
            file, name_in_file = self._tensors.place(name)
            self._names_by_location[file.name, name_in_file] = name

    def check_changes(self) -> None:
        """Refuse a change that the files have no place for, or that their codes would lose."""
        for path in self._lm.parameters:
            is_elsewhere = self._is_in_another_repository(path)
            packing = self._lm.names[path].packing
            if not (is_elsewhere or packing) or self._new_value(path) is None:
                continue
            published = self._read_floats(path, self._tensors.read)
            wanted = as_float32(self._new_value(path))
            if np.array_equal(published, wanted):
                continue
            if is_elsewhere:
                raise InputError(
                    f"{path} was changed, and {self._repository.name} has no place for it"
                )
            assert packing
            rounding = _measure_rounding(published, wanted, self._round_to_codes(path))
            if not rounding.keeps_change:
                raise InputError(
                    f"{self._repository.name} stores {path} in {packing.label}, which would keep "
                    f"{rounding.surviving_share:.0%} of its change; {ADVICE}"
                )

    def check_can_train(self, paths: Iterable[str]) -> None:
        """Refuse now if the changes that training makes to `paths` are likely to be refused."""
        name = self._repository.name
        for path in paths:
            if self._is_in_another_repository(path):
                raise InputError(f"the run would change {path}, and {name} has no place for it")
            packing = self._lm.names[path].packing
            # These keep only a change of a tenth of the weights' size or more. int8 often does.
            if packing and packing.label in ("int4", "FP8"):
                raise InputError(
                    f"{name} stores {path} in {packing.label}, so an export would round away "
                    f"what the run learns there, unless that is very large; {ADVICE}"
                )

    def write(self, out: StrPath, dtype: str) -> Path:
        """Write the copy to the new folder `out`. `check_changes` must have passed."""
        roundings: dict[str, Rounding] = {}  # of each tensor of floats, to its published type

        def rewrite(file: SafeTensorsFile) -> dict[str, np.ndarray] | None:
            return self._rewrite(file, dtype, roundings)

        with new_folder(out, outside=self._repository.folder) as folder:
            copy_files(self._repository, folder, rewrite)
            widened = [name for name in roundings if self._must_widen(name, roundings[name])]
            whole = Rounding.total(roundings.values())
            if not whole.keeps_change:  # other engines cast each tensor to the config's type
                declare_float32(folder, [self._tensors.place(name)[1] for name in widened])
        if widened and dtype == "auto":
            log.warning(
                "The published types would lose the change to %d of the tensors, so those were "
                "written in float32",
                len(widened),
            )
        return Path(out).expanduser()

    def _find_new_value(self, path: str) -> Any:
        """The value to write for a parameter, or None if the published one stands.

        What `quantize` or `dtype` rounded on loading is written as it was stored.
        """
        value = self._params[path]
        held = value.base if isinstance(value, Adapted) else value
        if not self._base.is_source_of(path, held):
            return value
        if isinstance(value, Adapted):
            return value.replace(base=self._as_stored(path, held))
        return self._as_stored(path, held) if self._base.saved else None

    def _as_stored(self, path: str, held: Any) -> Any:
        # A run that is still going may have deleted its checkpoint, and float32 has lost nothing.
        is_quantized = isinstance(held, Quantized)
        if not is_quantized and held.dtype == np.float32:
            return held
        return self._base.read(path)

    def _is_in_another_repository(self, path: str) -> bool:
        source = self._lm.names[path]
        first_tensor = source.stored_names(source.names[0])[0]
        file, _ = self._tensors.place(first_tensor)
        return not file.is_relative_to(self._repository.folder)

    def _read_floats(self, path: str, read: ReadTensor) -> np.ndarray:
        return read_parameter(read, self._lm.names[path], self._lm.shapes[path], as_float32)

    def _round_to_codes(self, path: str) -> np.ndarray:
        """What a reader would find after the new value of a quantized parameter was written."""
        source = self._lm.names[path]
        stored_names = source.stored_shapes(self._lm.shapes[path])
        tensors = {name: self._tensors.read(name) for name in stored_names}
        for name in source.names:
            write_parameter(tensors, source, name, source.part(self._new_value(path), name))
        return self._read_floats(path, tensors.__getitem__)

    def _rewrite(
        self, file: SafeTensorsFile, dtype: str, roundings: dict[str, Rounding]
    ) -> dict[str, np.ndarray] | None:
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
            if name in rebuilt:
                continue
            if self._lm.names[self._uses[name][0].path].packing:
                rebuilt |= self._rebuild_codes(name)
            else:
                rebuilt[name], roundings[name] = self._rebuild_floats(name, dtype)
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
        for path in EMBEDDING_TABLES:
            if path not in self._params:
                continue
            table = self._lm.names[path].names[0]
            if self._tensors.shape(table) != file.shape(name_in_file):
                continue
            if np.array_equal(self._tensors.read(table), file.read(name_in_file)):
                return table
        return None

    def _rebuild_codes(self, name: str) -> dict[str, np.ndarray]:
        """The quantized tensor `name` and the other of its pair, with their new values."""
        path, source_name = self._uses[name][0]
        pair = self._lm.names[path].stored_names(source_name)
        tensors = {stored_name: self._tensors.read(stored_name) for stored_name in pair}
        self._write_new_values(tensors, name)
        return tensors

    def _rebuild_floats(self, name: str, dtype: str) -> tuple[np.ndarray, Rounding]:
        """The tensor `name` with its new values, in float32 if its stored type would lose them."""
        wanted, rounded, rounding = self._round_floats(name)
        if dtype == "float32" or self._must_widen(name, rounding):
            return wanted.astype(np.float32, copy=False), rounding
        return rounded, rounding

    def _round_floats(self, name: str) -> tuple[np.ndarray, np.ndarray, Rounding]:
        """The tensor `name` with its new values, the same in its stored type, and what is lost."""
        published = self._tensors.read(name)
        if all(self._new_value(use.path) is None for use in self._uses[name]):
            return published, published, Rounding(change=0, error=0)
        wanted = published.astype(np.float32)
        self._write_new_values({name: wanted}, name)
        rounded = wanted.astype(published.dtype)
        return wanted, rounded, _measure_rounding(published, wanted, rounded)

    def _must_widen(self, name: str, rounding: Rounding) -> bool:
        if rounding.keeps_change:
            return False
        return self._is_matrix(name) or not self._rounding_of_small_tensors.keeps_change

    @cached_property
    def _rounding_of_small_tensors(self) -> Rounding:
        """Of all the gains, biases and the like. Any run leaves a few of them almost unchanged."""
        names = [name for name in self._uses if not self._is_matrix(name)]
        return Rounding.total([self._round_floats(name)[-1] for name in names])

    def _is_matrix(self, name: str) -> bool:
        return self._uses[name][0].path.endswith(MATRIX)

    def _write_new_values(self, tensors: dict[str, np.ndarray], name: str) -> None:
        for path, source_name in self._uses[name]:
            value = self._new_value(path)
            if value is not None:
                source = self._lm.names[path]
                write_parameter(tensors, source, source_name, source.part(value, source_name))


def _measure_rounding(published: np.ndarray, wanted: np.ndarray, rounded: np.ndarray) -> Rounding:
    """As `Rounding.of`, but on the host, since the model may leave its device no room."""

    def squared_distance(other: np.ndarray) -> float:
        difference = wanted - other.astype(np.float32)
        return float(np.square(difference, out=difference).sum())

    return Rounding(change=squared_distance(published), error=squared_distance(rounded))
