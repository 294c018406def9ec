"""The parameters that a run trains, and how they join the frozen ones."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from audex_jax.api.tts import TTS
from audex_jax.checkpoint.saving.adapters import apply_lora, lora_in
from audex_jax.training.recipe import Recipe
from modeling.adapters import Adapted
from modeling.quantized import as_floats
from modeling.weights import MATRIX, Params


def init_params(tts: TTS, recipe: Recipe) -> Params:
    """Build the float32 tree to train, in new arrays: all weights, or a LoRA's factors."""
    if recipe.full:
        sources = flatten_dict(tts.params["lm"], sep="/")
    else:
        sources = _collect_lora_factors(tts, recipe)

    shapes = {path: jax.eval_shape(_copy_as_float32, value) for path, value in sources.items()}
    sharding_tree = tts.shardings(unflatten_dict(shapes, sep="/"), fsdp=True)
    shardings = flatten_dict(sharding_tree, sep="/")
    copies = {}
    for path, value in sources.items():
        copies[path] = jax.jit(_copy_as_float32, out_shardings=shardings[path])(value)
    return unflatten_dict(copies, sep="/")


def merge_params(frozen: Params | None, trained: Params, dtype: str) -> Params:
    """Build the language model's weights: `frozen` with a LoRA, or else `trained` in `dtype`."""
    if frozen is not None:
        return apply_lora(frozen, trained)
    weights = flatten_dict(trained, sep="/")
    for path, value in weights.items():
        if path.endswith(MATRIX):
            weights[path] = value.astype(dtype)
    return unflatten_dict(weights, sep="/")


def _collect_lora_factors(tts: TTS, recipe: Recipe) -> dict[str, Any]:
    """The factors to train, by path.

    A LoRA that the model already has goes on being trained, and `targets` may add to it.
    """
    existing_factors = flatten_dict(lora_in(tts.params["lm"]), sep="/")
    if existing_factors and not recipe.targets:
        return existing_factors
    new_lora = tts.lora(rank=recipe.rank, targets=recipe.targets, seed=recipe.seed)
    return flatten_dict(new_lora, sep="/") | existing_factors


def _copy_as_float32(weight: Any) -> jax.Array:
    """A copy in the device's memory, dequantized and with any LoRA merged."""
    weight = jax.device_put(weight, jax.memory.Space.Device)
    floats = weight.merged() if isinstance(weight, Adapted) else as_floats(weight)
    return jnp.copy(floats)
