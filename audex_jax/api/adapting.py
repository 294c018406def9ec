"""Deriving a model from another: with other weights, another config or another adapter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from audex_jax.checkpoint.loading.weight_form import WeightForm, quantization_of
from audex_jax.checkpoint.saving.adapters import Adapter, apply_lora, replicated, without_lora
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

    run = Adapter(adapter, pipeline.family.name)
    factors = {}
    if not run.is_full:
        run.check_fits(pipeline.family.network("lm").shapes)
        factors = replicated(run.lora(), pipeline.placement.mesh)
    base_adapter = run.weights.folder if run.weights else None
    if run.weights and base_adapter != pipeline.origin.base_adapter:
        pipeline = _with_base_weights(pipeline, run.weights)
    adapted = _with_lora(pipeline, factors)
    if adapted.origin.base_adapter == base_adapter:  # or the run alone would not give these weights
        adapted.origin = replace(adapted.origin, adapter=run)
    return adapted


def _with_lora(pipeline: Pipeline, factors: Params) -> Pipeline:
    lm = apply_lora(without_lora(pipeline.params["lm"]), factors)
    return with_changes(pipeline, {"lm": lm})


def _with_base_weights(pipeline: Pipeline, full_run: Adapter | None) -> Pipeline:
    """Return a pipeline with a full fine-tuning's weights, or else the checkpoint's.

    They are held in the same type and quantization as those of `pipeline`.
    """
    converted = pipeline.origin.converted_weights
    quantize = pipeline.placement.quantize
    if full_run and converted and not quantize:
        quantize = quantization_of(converted.forms)
    form = replace(_lm_form(pipeline), dtype=pipeline.runtime.dtype, quantize=quantize)
    network = pipeline.family.network("lm")
    weights = network.checked_weights(full_run.saved if full_run else converted)
    base_adapter = full_run.folder if full_run else None
    return Pipeline(
        pipeline.family,
        pipeline.params | {"lm": network.load(weights, form)},
        pipeline.placement,
        pipeline.deployment,
        replace(pipeline.origin, base_adapter=base_adapter, adapter=None),
        pipeline.optional_networks,
    )


def _lm_form(pipeline: Pipeline) -> WeightForm:
    placement = pipeline.placement
    return WeightForm(
        mesh=placement.mesh, expert_layers=placement.expert_layers, fsdp=placement.fsdp
    )
