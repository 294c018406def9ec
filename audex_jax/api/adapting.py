"""Deriving a model from another: with other weights, another config or another adapter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from audex_jax.checkpoint.loading.weight_form import WeightForm, quantization_of
from audex_jax.checkpoint.saving.adapters import apply_lora, replicated, without_lora
from audex_jax.checkpoint.saving.stored_adapter import (
    FullFinetuning,
    StoredLora,
    full_finetuning_of,
    open_adapter,
)
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.families.base import ModelConfig
from audex_jax.synthesis.pipeline import Pipeline
from modeling.weights import Params


def with_changes(pipeline: Pipeline, params: Any, config: ModelConfig | None = None) -> Pipeline:
    """Return a pipeline with the trees in `params` and with `config`. The rest is shared."""
    if not isinstance(config, type(pipeline.family.config) | None):
        raise InputError("config should be like tts.config; change it with dataclasses.replace")
    params = {} if params is None else params
    if not isinstance(params, Mapping) or set(params) - set(pipeline.params):
        raise InputError(f"params should be a dict with the keys {' or '.join(pipeline.params)}")
    family = replace(pipeline.family, config=config or pipeline.family.config)
    forms = {"lm": _lm_form(pipeline), "codec": WeightForm(device=pipeline.placement.codec_device)}
    trees = {}
    for name, tree in (pipeline.params | dict(params)).items():
        trees[name] = family.network(name).adopted(tree, name, forms[name])
    return Pipeline(
        family,
        trees,
        pipeline.placement,
        pipeline.deployment,
        replace(pipeline.origin, adapter=None),
        pipeline.optional_networks.for_another_config(),
    )


def with_adapter(pipeline: Pipeline, adapter: StrPath | Params | None) -> Pipeline:
    """Return a pipeline with a training run's result, with a LoRA's factors, or with neither."""
    if isinstance(adapter, Mapping):
        return _with_lora(pipeline, adapter)
    if adapter is None:
        if pipeline.origin.base_adapter:
            pipeline = _with_base_weights(pipeline, None)
        return _with_lora(pipeline, {})

    family = pipeline.family
    run = open_adapter(adapter, family.name)
    full_run = full_finetuning_of(run, family.name)
    factors = _read_factors(pipeline, run) if isinstance(run, StoredLora) else {}
    if full_run and not _holds(pipeline, full_run):
        pipeline = _with_base_weights(pipeline, full_run)
    if isinstance(run, StoredLora):
        run.check_base(pipeline.origin.base, without_lora(pipeline.params["lm"]))
    adapted = _with_lora(pipeline, factors)
    base_adapter = full_run.folder if full_run else None
    if adapted.origin.base_adapter == base_adapter:  # or the run alone would not give these weights
        adapted.origin = replace(adapted.origin, adapter=run)
    return adapted


def read_lora(pipeline: Pipeline, folder: StrPath) -> Params:
    """Return the factors of a stored LoRA, whichever base it was trained on."""
    run = open_adapter(folder, pipeline.family.name)
    if not isinstance(run, StoredLora):
        raise InputError(f"{folder} holds a full fine-tuning, and no LoRA")
    return _read_factors(pipeline, run)


def _read_factors(pipeline: Pipeline, lora: StoredLora) -> Params:
    factors = lora.read(pipeline.family.network("lm"), pipeline.origin.base)
    return replicated(factors, pipeline.placement.mesh)


def _holds(pipeline: Pipeline, full_run: FullFinetuning) -> bool:
    """Whether the weights were loaded from `full_run`, and not from an earlier one in its place."""
    origin = pipeline.origin
    return origin.base_adapter == full_run.folder and origin.base.fingerprint == full_run.digest


def _with_lora(pipeline: Pipeline, factors: Params) -> Pipeline:
    lm = apply_lora(without_lora(pipeline.params["lm"]), factors)
    return with_changes(pipeline, {"lm": lm})


def _with_base_weights(pipeline: Pipeline, full_run: FullFinetuning | None) -> Pipeline:
    """Return a pipeline with a full fine-tuning's weights, or else the checkpoint's.

    They are held in the same type and quantization as those of `pipeline`.
    """
    origin = pipeline.origin
    network = pipeline.family.network("lm")
    form = replace(_lm_form(pipeline), dtype=origin.dtype, quantize=pipeline.placement.quantize)
    base = origin.checkpoint
    if full_run:
        base = full_run.as_base(network)
        form = replace(form, dtype=pipeline.runtime.dtype)
        converted = origin.checkpoint.saved
        if converted and not form.quantize:
            form = replace(form, quantize=quantization_of(converted.forms))
    lm = network.load(network.checked_weights(base.saved), form)
    base.note_loaded(lm)
    base_adapter = full_run.folder if full_run else None
    return Pipeline(
        pipeline.family,
        pipeline.params | {"lm": lm},
        pipeline.placement,
        pipeline.deployment,
        replace(origin, base=base, base_adapter=base_adapter, adapter=None),
        pipeline.optional_networks,
    )


def _lm_form(pipeline: Pipeline) -> WeightForm:
    placement = pipeline.placement
    return WeightForm(
        mesh=placement.mesh, expert_layers=placement.expert_layers, fsdp=placement.fsdp
    )
