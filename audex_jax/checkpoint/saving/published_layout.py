"""Writing a model's files again in their published layout, with some tensors changed."""

import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from audex_jax.checkpoint.formats import gptq
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.formats.safetensors_file import TYPES, SafeTensorsFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import Packing, Source
from audex_jax.checkpoint.tensors import INDEX
from modeling.adapters import Adapted
from modeling.ops.matmul import Matrix
from modeling.quantized import Quantized, as_floats, quantize

NARROW_DTYPE_FIELD = re.compile(r'("(?:torch_)?dtype"\s*:\s*)"b?float16"')

# From a file to the tensors that are written in its place, or to None if it stays as it is.
Rewrite = Callable[[SafeTensorsFile], dict[str, np.ndarray] | None]


def write_parameter(
    tensors: Mapping[str, np.ndarray], source: Source, name: str, value: Any
) -> None:
    """Write `value` into its place in the tensor `name`, rounded to the stored type."""
    assert not (source.layout or source.lengths), "only codecs are stored so, and they never change"
    packing = source.packing
    if not packing:
        _write_selection(tensors[name], source, as_float32(value) - np.float32(source.offset))
        return

    codes = tensors[name + packing.codes]
    scales = tensors[name + packing.scales]
    if packing.is_gptq:
        gptq.pack_into(
            codes,
            scales,
            group_size=packing.block[1],
            rows=source.selection[0],
            matrix=as_float32(value),
        )
        return
    quantized = _quantize_as_stored(value, packing, scales.dtype)
    new_codes, *scales_and_minimums = jax.device_get(jax.tree.leaves(quantized))
    _write_selection(codes, source, new_codes)
    _write_selection(scales, source, np.stack(scales_and_minimums, axis=-1))


def copy_files(repository: Repository, out: Path, rewrite: Rewrite = lambda file: None) -> None:
    """Copy all but the hidden files to `out`. Each safetensors file is offered to `rewrite`."""
    for name in repository.files():
        if any(part.startswith(".") for part in PurePosixPath(name).parts):
            continue
        source = repository.file(name)
        target = out / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            _copy_shard(SafeTensorsFile(source), target, rewrite)
        else:
            shutil.copyfile(source, target)


def declare_float32(folder: Path, tensor_names: Collection[str]) -> None:
    """Make float32 the type in each `config.json` under `folder` whose model has such a tensor."""
    for config in folder.rglob("config.json"):
        if not _tensor_names_in(config.parent).isdisjoint(tensor_names):
            # The text is edited, so that all else stays as it was published.
            text = config.read_text(encoding="utf-8")
            config.write_text(NARROW_DTYPE_FIELD.sub(r'\1"float32"', text), encoding="utf-8")


def _tensor_names_in(folder: Path) -> set[str]:
    """The tensors that a folder holds, or that its index lists."""
    names: set[str] = set()
    if (folder / INDEX).is_file():
        names.update(ConfigFile.read(folder / INDEX).section("weight_map").fields)
    for file in folder.glob("*.safetensors"):
        names.update(SafeTensorsFile(file).names)
    return names


def _copy_shard(shard: SafeTensorsFile, target: Path, rewrite: Rewrite) -> None:
    tensors = rewrite(shard)
    if tensors is None:
        shutil.copyfile(shard.path, target)
    else:
        save_file(tensors, target, shard.metadata)


def _write_selection(tensor: np.ndarray, source: Source, values: np.ndarray) -> None:
    shape = tensor[source.selection].shape
    tensor[source.selection] = values.reshape(shape).astype(tensor.dtype)


def _quantize_as_stored(value: Matrix, packing: Packing, scales_dtype: Any) -> Quantized:
    """`value` in the checkpoint's packing. It keeps its codes if it is in that packing already."""
    codes_dtype = np.dtype(TYPES[packing.kind]).name
    stored_as = (codes_dtype, packing.block)
    if isinstance(value, Quantized) and (value.codes.dtype.name, value.block) == stored_as:
        return value
    return quantize(as_float32(value), codes_dtype, packing.block, "float32", scales_dtype)


def as_float32(value: Matrix) -> np.ndarray:
    """A plain array, with any LoRA merged in and any quantization undone."""
    if isinstance(value, Adapted):
        value = jax.jit(Adapted.merged)(value)
    elif isinstance(value, Quantized):
        value = jax.jit(as_floats)(value)
    return np.asarray(value, np.float32)
