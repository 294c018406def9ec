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
from audex_jax.scoring import losses
from audex_jax.training import trainable
from audex_jax.training.loop import Step, default_optimizer
from audex_jax.training.recipe import Recipe
from audex_jax.training.trainer import WARMUP_SHARE
from modeling.axes import RULES
from modeling.quantized import Quantized
from modeling.sharding import with_shardings
from modeling.weights import Params
from sampling.scoring import Batch
from scripts.gpu import h100
from scripts.gpu.inspection import InspectedProgram, inspect_program
from scripts.gpu.programs import AbstractModel, shard_shapes


def step(model: AbstractModel, slots: int, kind: str, tokens: int, remat: bool) -> InspectedProgram:
    """The gradient's program for `lora` or `full` training, with `slots` examples to a data shard.

    Its peak of memory counts all that the run holds, and the update's peak too.
    """
    mesh = model.config.mesh
    backend = model.runtime.backend
    recipe = Recipe()
    is_lora = kind == "lora"
    weights = _shard(model, model.runtime.params)
    frozen = weights if is_lora else None
    trained = new_lora(weights, recipe.rank, (), 0) if is_lora else weights
    trained = _shard(model, _in_float32(trained))

    def loss(trained: Params, part: tuple[Params, Batch]) -> tuple[jax.Array, dict[str, Any]]:
        frozen, batch = part
        params = trainable.merge_params(frozen, trained, model.runtime.dtype)
        return losses.loss(backend, model.family.head, params, batch, remat, "sum"), {}

    optimizer = default_optimizer(recipe.learning_rate, recipe.steps, WARMUP_SHARE)
    programs = Step(loss, optimizer, trained)
    batch = _blank_batch(model, slots * data_shards(mesh), tokens)
    arguments: tuple[Any, ...] = (trained, (frozen, batch))
    compiled = h100.compiled(programs.compute_gradients, arguments=arguments, mesh=mesh)
    gradient = inspect_program(compiled)
    optimizer_state = h100.place_on_cards(programs.init.eval_shape(trained), mesh)
    arguments = (trained, optimizer_state, trained, np.float32(0))
    update = inspect_program(h100.compiled(programs.update, arguments=arguments, mesh=mesh))

    # To each program's peak, add what the run holds and the program does not take.
    weight_bytes = size_in_bytes(shard_shapes(weights))
    gradient_peak = gradient.peak_bytes + size_in_bytes(shard_shapes(optimizer_state))
    if not is_lora:
        gradient_peak += weight_bytes
    update_peak = update.peak_bytes + weight_bytes
    return replace(gradient, peak_bytes=max(gradient_peak, update_peak), floor_bytes=weight_bytes)


def _shard(model: AbstractModel, params: Params) -> Params:
    """The shapes of `params` on the cards, divided over both axes of a mesh."""
    mesh = model.config.mesh
    if mesh:
        shardings = model.family.network("lm").shardings(params, WeightForm(mesh=mesh, fsdp=True))
        params = with_shardings(params, shardings)
    return h100.place_on_cards(params, mesh)


def _in_float32(params: Params) -> Params:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32),
        params,
        is_leaf=lambda node: isinstance(node, Quantized),
    )


def _blank_batch(model: AbstractModel, examples: int, tokens: int) -> Batch:
    def zeros(*shape: int, dtype: Any) -> Any:
        return np.zeros((examples, *shape), dtype)

    rows = jax.tree.map(
        lambda leaf: zeros(tokens, *leaf.shape[2:], dtype=leaf.dtype), model.sampling.pending
    )
    batch = Batch(
        rows,
        loss_mask=zeros(tokens, dtype=bool),
        ends=zeros(dtype=bool),
        is_null=zeros(dtype=bool),
        seed=zeros(2, dtype=np.uint32),
    )
    if not model.config.mesh:
        return batch
    by_slot = NamedSharding(model.config.mesh, PartitionSpec(RULES["slots"]))
    return with_shardings(batch, jax.tree.map(lambda _: by_slot, batch))
