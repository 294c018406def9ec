"""Writing a model's files again in their published layout, with some tensors changed."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from audex_jax.checkpoint.formats import gptq
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import Source
from audex_jax.checkpoint.tensors import TYPES, SafeTensorsFile
from modeling.adapters import Adapted
from modeling.ops.matmul import Matrix
from modeling.quantized import Quantized, as_floats, quantize

# From a file to the tensors that are written in its place, or to None if it stays as it is.
Rewrite = Callable[[SafeTensorsFile], dict[str, np.ndarray] | None]


def write_parameter(
    tensors: Mapping[str, np.ndarray], source: Source, name: str, value: Any
) -> None:
    """The reverse of `read_parameter`: put `value` in its place, rounded to the stored type."""
    assert not (source.layout or source.lengths), "only codecs are stored so, and they never change"
    if (packing := source.packing) and packing.is_gptq:
        codes, scales = (tensors[stored] for stored in source.stored_names(name))
        gptq.pack_into(codes, scales, packing.block[1], source.selection[0], _floats(value))
        return
    if packing:
        kind, grid_type = np.dtype(TYPES[packing.kind]).name, tensors[name + packing.scales].dtype
        form = (value.codes.dtype, value.block) if isinstance(value, Quantized) else None
        if form != (kind, packing.block):
            value = quantize(_floats(value), kind, packing.block, "float32", grid_type)
        codes, *grids = jax.device_get(jax.tree.leaves(value))
        parts = {name + packing.codes: codes, name + packing.scales: np.stack(grids, axis=-1)}
    else:
        parts = {name: _floats(value) - np.float32(source.offset)}
    for stored, part in parts.items():
        place = tensors[stored][source.selection]
        tensors[stored][source.selection] = part.reshape(place.shape).astype(place.dtype)


def _floats(value: Matrix) -> np.ndarray:
    if isinstance(value, Adapted):
        value = jax.jit(Adapted.merged)(value)
    elif isinstance(value, Quantized):
        value = jax.jit(as_floats)(value)
    return np.asarray(value, np.float32)


def copy_files(repository: Repository, out: Path, rewrite: Rewrite = lambda file: None) -> None:
    for file in repository.files():
        if any(part.startswith(".") for part in PurePosixPath(file).parts):
            continue
        source, target = repository.file(file), out / file
        target.parent.mkdir(parents=True, exist_ok=True)
        stored = SafeTensorsFile(source) if file.endswith(".safetensors") else None
        if stored and (tensors := rewrite(stored)) is not None:
            save_file(tensors, target, stored.handle.metadata())
        else:
            shutil.copyfile(source, target)
