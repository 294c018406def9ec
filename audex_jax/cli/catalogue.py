"""The commands that describe models without loading their weights."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import click
import jax
from jax.sharding import AbstractMesh

from audex_jax.api.opening import OpenModel, open_model, weight_form_for
from audex_jax.backend.cpu import use_kernel
from audex_jax.backend.devices import mesh_sizes
from audex_jax.backend.hardware import cpu_fallback, device_names
from audex_jax.backend.selection import card_obstacle, jax_obstacle
from audex_jax.checkpoint.loading.footprints import footprint
from audex_jax.checkpoint.loading.reader import Weights
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network
from audex_jax.cli.flags import source_flags, storage_flags
from audex_jax.cli.sections import sectioned_command
from audex_jax.families import DEFAULT_MODEL, RELEASES
from audex_jax.families.base import Parts
from audex_jax.options.schema import VOICE_OPTIONS
from modeling.axes import MESH_AXES
from modeling.config import BackboneConfig

SHOWN_DEFAULTS = (
    "cfg_scale",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "max_steps",
    "seed",
)


@sectioned_command
def models() -> None:
    """List the models that have an alias."""
    for alias, release in RELEASES.items():
        source = release.hub_id or "bundled"
        click.echo(f"{alias:<14}{source:<36}{release.description} ({release.licence})")


@sectioned_command
@click.argument("model", default=DEFAULT_MODEL)
@source_flags
@storage_flags
def inspect(model: str, revision: str | None, codec: str | None, mesh: Any, **flags: Any) -> None:
    """Show MODEL's sizes, memory and defaults. The language model's weights are not downloaded."""
    weight_form = weight_form_for(flags["dtype"], flags["quantize"], flags["device_expert_layers"])
    if mesh:
        weight_form = replace(weight_form, mesh=AbstractMesh(mesh_sizes(mesh), MESH_AXES))
    opened = open_model(model, revision, Parts(codec))
    family = opened.family
    repository = family.repository
    config = family.config
    defaults = family.defaults({})
    weights = None
    if repository.revision is None or opened.conversion:  # the headers are free to read
        weights = opened.checked_weights()
        opened.codec.checked_tensors()

    frame_rate = config.codec.sample_rate / config.codec.hop
    shown_defaults = [f"{name} {defaults[name]}" for name in SHOWN_DEFAULTS if name in defaults]
    voice_options = [name for name in defaults if name in VOICE_OPTIONS]
    facts = {
        "model": f"{repository.name} {repository.revision or ''}".strip(),
        "family": family.name,
        "backbone": _describe_backbone(config.lm.backbone),
        "vocabulary": f"{config.lm.vocab_size:,}",
        **_describe_sizes(opened, weight_form, weights),
        "device": cpu_fallback() or device_names(jax.local_devices()),
        "products": _describe_matmul_kernels(),
        "audio": f"{config.codec.sample_rate} Hz, {frame_rate:.4g} frames a second",
        "context": f"{config.max_context:,} tokens",
        "long text": f"in pieces of about {config.piece_chars} characters",
        "defaults": ", ".join(shown_defaults),
        "voices": ", ".join(voice_options) or "its own only",
    }
    for name, value in facts.items():
        click.echo(f"{name:<12}{value}")


def _describe_matmul_kernels() -> str:
    if jax.default_backend() == "cpu":
        return use_kernel()
    obstacle = card_obstacle(jax.local_devices()[0]) or jax_obstacle()
    if obstacle:
        return f"XLA and none of our kernels: {obstacle}"
    return "the GPU kernels that pass their checks; see `audex-jax doctor`"


def _describe_sizes(
    model: OpenModel, weight_form: WeightForm, weights: Weights | None
) -> dict[str, str]:
    """The lines `parameters`, `weights` and `memory`. The last is for this `weight_form`."""
    lm_count = _count_parameters(model.lm)
    codec_count = _count_parameters(model.codec)
    codec_megabytes = footprint(model.codec, WeightForm()).device / 1e6

    def total_in(dtype: str) -> str:
        lm_megabytes = footprint(model.lm, WeightForm(dtype), weights).device / 1e6
        return f"{lm_megabytes + codec_megabytes:,.0f} MB in {dtype}"

    device_bytes, host_bytes = footprint(model.lm, weight_form, weights)
    memory = f"{device_bytes / 1e6:,.1f} MB per device for the language model"
    if host_bytes:
        memory += f", {host_bytes / 1e6:,.1f} MB more for each in host memory"
    return {
        "parameters": f"{lm_count:,} in the language model, {codec_count:,} in the codec's decoder",
        "weights": f"about {total_in('bfloat16')}, {total_in('float32')}",
        "memory": f"{memory}, and {codec_megabytes:,.1f} MB for the codec",
    }


def _count_parameters(network: Network) -> int:
    return sum(math.prod(shape) for shape in network.shapes.values())


def _describe_backbone(backbone: BackboneConfig) -> str:
    """Such as "7 layers of width 56: 3 Mamba, 3 MoE, 1 Attention"."""
    counts = Counter[str]()
    for layer in backbone.layers:
        for part in (layer.mixer, layer.feed_forward):
            if part is not None:
                kind = type(part).__name__.removesuffix("Config")
                counts[kind] += 1
    parts = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return f"{len(backbone.layers)} layers of width {backbone.hidden_size}: {parts}"
