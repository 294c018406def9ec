"""The parameters that a run trains."""

import zlib
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from audex_jax.checkpoint.adapters import replicated
from audex_jax.common.errors import InputError
from audex_jax.training.recipe import Recipe
from modeling.adapters import Adapted
from modeling.quantized import as_floats
from modeling.weights import MATRIX, ROUTED_EXPERTS, Params


def initial(params: Params, recipe: Recipe, mesh: Mesh | None) -> Params:
    """The float32 tree to train: all weights, or a `down` and an `up` for each adapted matrix."""
    flat = flatten_dict(params, sep="/")
    if recipe.full:
        return unflatten_dict({path: _expand(value) for path, value in flat.items()}, sep="/")
    if any(isinstance(value, Adapted) for value in flat.values()):
        raise InputError("the model already has an adapter; export it, and train the export")
    matrices = [path for path in flat if path.endswith(MATRIX)]
    for pattern in recipe.targets:
        if not any(fnmatchcase(path, pattern) for path in matrices):
            raise InputError(
                f"no matrix matches the target {pattern!r}; they are like {matrices[-1]}"
            )

    def is_target(path: str) -> bool:
        if recipe.targets:
            return any(fnmatchcase(path, pattern) for pattern in recipe.targets)
        return not ROUTED_EXPERTS.fullmatch(path)

    def factors(path: str) -> dict[str, np.ndarray]:
        *stack, outs, ins = flat[path].shape
        rank = min(recipe.rank, outs, ins)
        rng = np.random.default_rng([recipe.seed, zlib.crc32(path.encode())])
        down = rng.standard_normal((*stack, rank, ins), np.float32) * np.float32(ins**-0.5)
        return {"down": down, "up": np.zeros((*stack, outs, rank), np.float32)}

    return replicated({path: factors(path) for path in filter(is_target, matrices)}, mesh)


def in_dtype(params: Params, dtype: str) -> Params:
    flat = flatten_dict(params, sep="/")
    matrices = {path: value.astype(dtype) for path, value in flat.items() if path.endswith(MATRIX)}
    return unflatten_dict(flat | matrices, sep="/")


@jax.jit
def _expand(value: Any) -> jax.Array:
    """Always a new array, since training consumes it."""
    value = jax.device_put(value, jax.memory.Space.Device)
    return jnp.copy(value.merged() if isinstance(value, Adapted) else as_floats(value))
