"""Writing a model's files again in their published layout, with some tensors changed."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from audex_jax.checkpoint.names import Source
from audex_jax.checkpoint.repository import Repository
from audex_jax.checkpoint.tensors import TYPES, SafeTensorsFile
from modeling.quantized import quantize


def write_parameter(
    tensors: Mapping[str, np.ndarray], source: Source, name: str, value: np.ndarray
) -> None:
    """The reverse of `read_parameter`: put `value` in its place, rounded to the stored type."""
    assert not (source.layout or source.lengths), "only codecs are stored so, and they never change"
    for stored, part in _stored_parts(tensors, source, name, value):
        place = tensors[stored][source.selection]
        tensors[stored][source.selection] = part.reshape(place.shape).astype(place.dtype)


def _stored_parts(
    tensors: Mapping[str, np.ndarray], source: Source, name: str, value: Any
) -> Iterator[tuple[str, np.ndarray]]:
    if not (packing := source.packing):
        yield name, value.astype(np.float32) - np.float32(source.offset)
        return
    kind, grid_type = np.dtype(TYPES[packing.kind]).name, tensors[name + packing.scales].dtype
    packed = jax.device_get(quantize(value, kind, packing.block, "float32", grid_type))
    yield name + packing.codes, packed.codes
    yield name + packing.scales, np.stack(jax.tree.leaves(packed)[1:], axis=-1)


def copy_files(
    repository: Repository,
    out: Path,
    rewritten: Mapping[Path, Callable[[SafeTensorsFile], dict[str, np.ndarray]]],
    skips: Callable[[str], bool] = lambda file: False,
) -> None:
    """Copy a repository. A file in `rewritten` gets the tensors that its function returns."""
    for file in repository.files():
        if skips(file) or any(part.startswith(".") for part in PurePosixPath(file).parts):
            continue
        source, target = repository.file(file), out / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if source in rewritten:
            stored = SafeTensorsFile(source)
            save_file(rewritten[source](stored), target, stored.handle.metadata())
        else:
            shutil.copyfile(source, target)
