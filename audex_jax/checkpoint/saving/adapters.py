"""A LoRA's factors: making them, and putting them into a model's matrices and taking them out."""

import zlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from audex_jax.common.errors import InputError
from audex_jax.options.bounds import Number
from modeling.adapters import Adapted
from modeling.weights import MATRIX, ROUTED_EXPERTS, Params

# What a training run's folder holds.
FOLDER = "adapter"
RECORD = "training.json"
CHECKPOINTS = "checkpoints"
# The key of `TTS.base_fingerprint` in a run's record and in an adapter's manifest.
BASE_FINGERPRINT = "base_fingerprint"

RANK = Number(int, 1, 1024)


def new_lora(params: Params, rank: int, targets: Sequence[str], seed: int) -> Params:
    """A `down` and an `up` for each matrix that is a target. `up` is zero, so nothing changes."""
    flat = flatten_dict(params, sep="/")
    factors = {
        path: _initial_factors(path, flat[path].shape, rank, seed)
        for path in select_targets(params, targets)
    }
    return unflatten_dict(factors, sep="/")


def select_targets(params: Params, targets: Sequence[str]) -> list[str]:
    """The matrices that match a pattern in `targets`, or by default all but the routed experts."""
    matrices = [path for path in flatten_dict(params, sep="/") if path.endswith(MATRIX)]
    if not targets:
        return [path for path in matrices if not ROUTED_EXPERTS.fullmatch(path)]
    for pattern in targets:
        if not any(fnmatchcase(path, pattern) for path in matrices):
            raise InputError(
                f"no matrix matches the target {pattern!r}; they are like {matrices[-1]}"
            )
    return [path for path in matrices if any(fnmatchcase(path, pattern) for pattern in targets)]


def _initial_factors(
    path: str, shape: tuple[int, ...], rank: int, seed: int
) -> dict[str, np.ndarray]:
    *stack, outputs, inputs = shape
    rank = min(rank, outputs, inputs)
    # Seeding by path keeps a matrix's draw the same whichever others are targets.
    rng = np.random.default_rng([seed, zlib.crc32(path.encode())])
    down = rng.standard_normal((*stack, rank, inputs), np.float32) * np.float32(inputs**-0.5)
    return {"down": down, "up": np.zeros((*stack, outputs, rank), np.float32)}


def apply_lora(params: Params, lora: Params) -> Params:
    """`params`, which are `tts.params` or its `lm`, with `lora` in its matrices.

    It is a pure function, and copies no weight. A matrix that had a LoRA gets the new one instead.
    """
    # An MLP has a submodule named `down` too, but that is a dict.
    is_one_matrix = "down" in lora and not isinstance(lora["down"], dict)
    if is_one_matrix:
        return Adapted(_base_of(params), **lora)
    if "lm" in params:
        return params | {"lm": apply_lora(params["lm"], lora)}
    return params | {name: apply_lora(params[name], subtree) for name, subtree in lora.items()}


def lora_in(params: Params) -> Params:
    """The factors of the LoRA that `params` has. The tree is empty if it has none."""
    factors = {
        path: {"down": matrix.down, "up": matrix.up}
        for path, matrix in adapted_matrices(params).items()
    }
    return unflatten_dict(factors, sep="/")


def without_lora(params: Params) -> Params:
    """`params` with each adapted matrix replaced by its base."""
    flat = flatten_dict(params, sep="/")
    return unflatten_dict({path: _base_of(value) for path, value in flat.items()}, sep="/")


def rank_in(params: Params) -> int:
    """The rank of the LoRA that `params` has, or 0."""
    ranks = [matrix.down.shape[-2] for matrix in adapted_matrices(params).values()]
    return max(ranks, default=0)


def replicated(tree: Params, mesh: Mesh | None) -> Params:
    """Put all of `tree` on each device of `mesh`, or without one on the default device."""
    sharding = NamedSharding(mesh, PartitionSpec()) if mesh else None
    return jax.device_put(tree, sharding)


def adapted_matrices(params: Params) -> dict[str, Adapted]:
    """The matrices that have a LoRA, by path."""
    flat = flatten_dict(params, sep="/")
    return {path: value for path, value in flat.items() if isinstance(value, Adapted)}


def _base_of(value: Any) -> Any:
    return value.base if isinstance(value, Adapted) else value
