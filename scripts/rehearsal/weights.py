"""Files of random weights, under which a model's activations stay finite."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from audex_jax.checkpoint.formats.safetensors_file import TYPES
from audex_jax.checkpoint.names import Shape

# Drawing billions of numbers would take minutes, so this many are drawn and repeated. It is a
# prime, so that no two rows of a matrix are alike.
DRAWN_VALUES = 262_147
FAVOURED_SCALE = 8  # of the head's rows for codes, so that those are what it samples


class Tensor(NamedTuple):
    """A tensor that is to be written, without its values."""

    shape: Shape
    kind: str  # the element type, as safetensors names it
    codebooks: tuple[range, ...] = ()  # of a head: the rows of the tokens that it is to sample

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(TYPES[self.kind]).itemsize


def random_values(name: str, tensor: Tensor) -> np.ndarray:
    """A tensor's values, at the scale that its name and shape call for. The name seeds them."""
    dtype = TYPES[tensor.kind]
    if name.endswith("istft.window"):  # overlap-add divides by it
        return np.hanning(tensor.size + 1)[:-1].astype(dtype)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    drawn = rng.standard_normal(min(tensor.size, DRAWN_VALUES), np.float32)
    is_vector = len(tensor.shape) == 1
    is_gain = name.endswith(("alpha", "weight_g")) or (is_vector and name.endswith("weight"))
    if is_gain:
        drawn = 1 + 0.02 * drawn
    elif is_vector:
        drawn = 0.02 * drawn
    else:
        drawn = drawn / math.sqrt(math.prod(tensor.shape[1:]))
    values = np.resize(drawn.astype(dtype), tensor.shape)
    if tensor.codebooks:  # with equal rows each is sampled as often, and a frame needs them all
        favoured = values[tensor.codebooks[0]] * FAVOURED_SCALE
        for rows in tensor.codebooks:
            values[rows] = favoured
    return values


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    values = {name: random_values(name, tensor) for name, tensor in tensors.items()}
    save_file(values, path, {"format": "pt"})


def write_torch(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, Any]) -> None:
    """Write a state dict as descript-audiotools saves one."""
    import torch

    state = OrderedDict(
        (name, torch.tensor(random_values(name, tensor))) for name, tensor in tensors.items()
    )
    vars(state)["_metadata"] = OrderedDict({"": {"version": 1}})  # as `Module.state_dict` adds
    torch.save({"state_dict": state, "metadata": metadata}, path)
