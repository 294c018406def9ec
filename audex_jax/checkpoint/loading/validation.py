"""Validating weights against the parameters that a module declares."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams
from audex_jax.checkpoint.formats.safetensors_file import FLOATS
from audex_jax.checkpoint.names import Shape, Source
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.common.errors import CheckpointError, InputError

log = logging.getLogger(__name__)


def validate_tensors(
    tensors: Tensors,
    expected_shapes: Mapping[str, Shape],
    sources: Iterable[Source],
    unused: tuple[str, ...],
) -> None:
    """Raise if a tensor is missing, of the wrong type or shape, or unexpected.

    Tensors that match a pattern in `unused` are allowed, and are not looked at.
    """
    present = set(tensors.names)
    faults = [f"tensor {name} is missing" for name in expected_shapes if name not in present]
    present_shapes = {name: shape for name, shape in expected_shapes.items() if name in present}
    faults += _mismatches(tensors, present_shapes, _code_kinds(sources))
    faults += _unexpected(present - set(expected_shapes), unused)
    if faults:
        more = f" (and {len(faults) - 1} more faults)" if len(faults) > 1 else ""
        raise CheckpointError(f"{tensors.origin}: {faults[0]}{more}")


def validate_saved_params(saved: OrbaxParams, shapes: Mapping[str, Shape]) -> None:
    """Raise unless `saved` has a parameter of each of `shapes`."""
    for path, shape in shapes.items():
        if path not in saved.forms or saved.forms[path].shape != shape:
            raise CheckpointError(f"{saved.origin} has no {path} of the shape in its config")


def validate_user_params(flat: Mapping[str, Any], shapes: Mapping[str, Shape], name: str) -> None:
    """Raise unless a user's flattened `params[name]` has a parameter of each of `shapes`."""
    for path, shape in shapes.items():
        if path not in flat:
            raise InputError(f"params has no {name}/{path}, which the config calls for")
        found = np.shape(flat[path])
        if found != shape:
            raise InputError(f"{name}/{path} has shape {list(found)}, expected {list(shape)}")


def _code_kinds(sources: Iterable[Source]) -> dict[str, str]:
    """The element type of each tensor of quantized codes. All others hold floats."""
    kinds = {}
    for source in sources:
        if source.packing:
            for name in source.names:
                kinds[name + source.packing.codes] = source.packing.kind
    return kinds


def _mismatches(
    tensors: Tensors, shapes: Mapping[str, Shape], code_kinds: Mapping[str, str]
) -> Iterator[str]:
    for name, shape in shapes.items():
        allowed_kinds = (code_kinds[name],) if name in code_kinds else FLOATS
        kind = tensors.kind(name)
        if kind not in allowed_kinds:
            yield f"tensor {name} is {kind}, expected {' or '.join(allowed_kinds)}"
        elif tensors.shape(name) != shape:
            yield f"tensor {name} has shape {list(tensors.shape(name))}, expected {list(shape)}"


def _unexpected(names: Iterable[str], unused: tuple[str, ...]) -> Iterator[str]:
    for name in sorted(names):
        if any(fnmatchcase(name, pattern) for pattern in unused):
            continue
        if name.endswith((".weight", ".bias")):
            yield f"tensor {name} has no place in the model that the config describes"
        else:  # torch also saves buffers, such as rotary tables, which we compute
            log.debug("Ignoring %s", name)
