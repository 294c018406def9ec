"""A step of `finetune` with its default settings, from shapes alone."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.saving.adapters import new_lora
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.sizes import data_shards
from audex_jax.training import trainable
from audex_jax.training.loop import Step, default_optimizer
from audex_jax.training.recipe import Recipe
from modeling.axes import RULES
from modeling.ops.dispatch import Backend, using
from modeling.quantized import Quantized
from modeling.weights import Params
from sampling.scoring import Batch, total_loss
from scripts.gpu import h100
from scripts.gpu.inspection import Inspected, inspected
from scripts.gpu.programs import Abstract, on_a_card, placed


def step(model: Abstract, slots: int, kind: str, tokens: int, remat: bool) -> Inspected:
    """The gradient's program. Its peak counts all that the run holds, and the update's too."""
    family, mesh, recipe = model.family, model.config.mesh, Recipe()

    def divided(tree: Params) -> Params:
        shardings = family.network("lm").shardings(tree, WeightForm(mesh=mesh, fsdp=True))
        return h100.on_cards(placed(tree, shardings) if mesh else tree, mesh)

    weights = divided(model.runtime.params)
    frozen = weights if kind == "lora" else None
    trained = new_lora(weights, recipe.rank, (), 0) if frozen else weights
    in_float32 = jax.tree.map(
        lambda own: jax.ShapeDtypeStruct(own.shape, jnp.float32),
        trained,
        is_leaf=lambda own: isinstance(own, Quantized),
    )
    trained = divided(in_float32)

    def loss(trained: Params, part: tuple[Params, Batch]) -> tuple[jax.Array, dict[str, Any]]:
        params = trainable.joined(part[0], trained, model.runtime.dtype)
        return total_loss(family.head, params, part[1], remat), {}

    programs = Step(loss, default_optimizer(recipe.learning_rate, recipe.steps, 0.05), trained)
    with using(Backend("gpu")):
        arguments = (trained, (frozen, _batch(model, slots * data_shards(mesh), tokens)))
        gradient = inspected(
            h100.compiled(programs.of_part, arguments=arguments, mesh=mesh), 1, 0, 1
        )
    state = h100.on_cards(programs.init.eval_shape(trained), mesh)
    updated = (trained, state, trained, np.float32(0))
    update = inspected(h100.compiled(programs.update, arguments=updated, mesh=mesh), 1, 0, 1)

    own_weights, own_state = (size_in_bytes(on_a_card(tree)) for tree in (weights, state))
    beside = own_state + (0 if frozen else own_weights)
    peak = max(gradient.peak_bytes + beside, update.peak_bytes + own_weights)
    return replace(gradient, peak_bytes=peak, floor_bytes=own_weights)


def _batch(model: Abstract, count: int, tokens: int) -> Batch:
    mesh, flags = model.config.mesh, np.zeros(count, bool)
    rows = jax.tree.map(
        lambda own: np.zeros((count, tokens, *own.shape[2:]), own.dtype), model.sampling.pending
    )
    fields: Any = (np.zeros((count, tokens), bool), flags, flags, np.zeros((count, 2), np.uint32))
    batch, by_slot = (
        Batch(rows, *fields),
        mesh and NamedSharding(mesh, PartitionSpec(RULES["slots"])),
    )
    return placed(batch, jax.tree.map(lambda _: by_slot, batch)) if mesh else batch
