"""The commands that describe models without loading their weights."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import click
import jax
from jax.sharding import AbstractMesh

from audex_jax.api.loading import OpenModel, open_model, storage_for
from audex_jax.backend.cpu import use_kernel
from audex_jax.backend.devices import mesh_sizes
from audex_jax.backend.hardware import cpu_fallback, device_names
from audex_jax.backend.selection import card_obstacle, jax_obstacle
from audex_jax.checkpoint.loading.footprints import footprint
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Weights
from audex_jax.cli.flags import source_flags, storage_flags
from audex_jax.cli.sections import sectioned_command
from audex_jax.families import DEFAULT_MODEL, RELEASES
from audex_jax.families.base import Parts
from audex_jax.options.schema import VOICE_OPTIONS
from modeling.axes import MESH_AXES
from modeling.config import BackboneConfig

SHOWN = ("cfg_scale", "temperature", "top_k", "top_p", "repetition_penalty", "max_steps", "seed")


@sectioned_command
def models() -> None:
    """List the models that have an alias."""
    for alias, release in RELEASES.items():
        click.echo(
            f"{alias:<14}{release.hub_id or 'bundled':<36}{release.description} ({release.licence})"
        )


@sectioned_command
@click.argument("model", default=DEFAULT_MODEL)
@source_flags
@storage_flags
def inspect(model: str, revision: str | None, codec: str | None, mesh: Any, **flags: Any) -> None:
    """Show MODEL's sizes, memory and defaults. The language model's weights are not downloaded."""
    storage = storage_for(flags["dtype"], flags["quantize"], flags["device_expert_layers"])
    storage = replace(storage, mesh=mesh and AbstractMesh(mesh_sizes(mesh), MESH_AXES))
    opened = open_model(model, revision, Parts(codec))
    family, repository, weights = opened.family, opened.family.repository, None
    config, audio, defaults = family.config, family.config.codec, family.defaults({})
    if repository.revision is None or opened.conversion:  # the headers are free to read
        weights = opened.checked_weights()
        opened.codec.checked_tensors()
    facts = {
        "model": f"{repository.name} {repository.revision or ''}".strip(),
        "family": family.name,
        "backbone": _describe(config.lm.backbone),
        "vocabulary": f"{config.lm.vocab_size:,}",
        **_sizes(opened, storage, weights),
        "device": cpu_fallback() or device_names(jax.local_devices()),
        "products": use_kernel() if jax.default_backend() == "cpu" else _gpu_products(),
        "audio": f"{audio.sample_rate} Hz, {audio.sample_rate / audio.hop:.4g} frames a second",
        "context": f"{config.max_context:,} tokens",
        "long text": f"in pieces of about {config.piece_chars} characters",
        "defaults": ", ".join(f"{name} {defaults[name]}" for name in SHOWN if name in defaults),
        "voices": ", ".join(name for name in defaults if name in VOICE_OPTIONS) or "its own only",
    }
    for name, value in facts.items():
        click.echo(f"{name:<12}{value}")


def _gpu_products() -> str:
    obstacle = card_obstacle(jax.local_devices()[0]) or jax_obstacle()
    if obstacle:
        return f"XLA and none of our kernels: {obstacle}"
    return "the GPU kernels that pass their checks; see `audex-jax doctor`"


def _sizes(model: OpenModel, storage: WeightForm, weights: Weights | None) -> dict[str, str]:
    lm, codec = (sum(map(math.prod, own.shapes.values())) for own in (model.lm, model.codec))
    codec_megabytes = footprint(model.codec, WeightForm()).device / 1e6

    def whole(dtype: str) -> str:
        megabytes = footprint(model.lm, WeightForm(dtype), weights).device / 1e6 + codec_megabytes
        return f"{megabytes:,.0f} MB in {dtype}"

    on_device, on_host = footprint(model.lm, storage, weights)
    memory = f"{on_device / 1e6:,.1f} MB per device for the language model"
    if on_host:
        memory += f", {on_host / 1e6:,.1f} MB more for each in host memory"
    return {
        "parameters": f"{lm:,} in the language model, {codec:,} in the codec's decoder",
        "weights": f"about {whole('bfloat16')}, {whole('float32')}",
        "memory": f"{memory}, and {codec_megabytes:,.1f} MB for the codec",
    }


def _describe(backbone: BackboneConfig) -> str:
    parts = (part for layer in backbone.layers for part in (layer.mixer, layer.feed_forward))
    kinds = Counter(type(part).__name__.removesuffix("Config") for part in parts if part)
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    return f"{len(backbone.layers)} layers of width {backbone.hidden_size}: {listed}"
