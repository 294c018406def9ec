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


def initial(tts: TTS, recipe: Recipe) -> Params:
    """The float32 tree to train, in new arrays: all weights, or a LoRA's factors.

    A LoRA that the model already has goes on being trained, and `targets` may add to it.
    """
    flat = flatten_dict(tts.params["lm"], sep="/")
    if not recipe.full:
        flat = flatten_dict(lora_in(tts.params["lm"]), sep="/")
        if recipe.targets or not flat:
            flat = flatten_dict(tts.lora(recipe.rank, recipe.targets, recipe.seed), sep="/") | flat
    forms = unflatten_dict({p: jax.eval_shape(_expand, own) for p, own in flat.items()}, sep="/")
    places = flatten_dict(tts.shardings(forms, fsdp=True), sep="/")
    copies = {p: jax.jit(_expand, out_shardings=places[p])(own) for p, own in flat.items()}
    return unflatten_dict(copies, sep="/")


def joined(frozen: Params | None, trained: Params, dtype: str) -> Params:
    """The language model's weights. Nothing is `frozen` if all are trained."""
    if frozen is not None:
        return apply_lora(frozen, trained)
    flat = flatten_dict(trained, sep="/")
    matrices = {path: value.astype(dtype) for path, value in flat.items() if path.endswith(MATRIX)}
    return unflatten_dict(flat | matrices, sep="/")


def _expand(value: Any) -> jax.Array:
    value = jax.device_put(value, jax.memory.Space.Device)
    return jnp.copy(value.merged() if isinstance(value, Adapted) else as_floats(value))
