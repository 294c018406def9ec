"""The commands that describe models without loading their weights."""

import math
from collections import Counter

import click

from audex_jax.engine.options import VOICE_OPTIONS
from audex_jax.families import DEFAULT_MODEL, RELEASES, find_model, open_family
from audex_jax.families.base import Parts
from modeling.config import BackboneConfig


@click.command()
def models() -> None:
    """List the models that have an alias."""
    for alias, release in RELEASES.items():
        click.echo(
            f"{alias:<14}{release.hub_id or 'bundled':<36}{release.description} ({release.licence})"
        )


@click.command()
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--revision", help="A hub branch, tag or commit.")
@click.option("--codec", help="A codec that is published separately: a hub id or a folder.")
def inspect(model: str, revision: str | None, codec: str | None) -> None:
    """Show MODEL's sizes and defaults. The language model's weights are not downloaded."""
    repository = find_model(model, revision)
    family = open_family(repository, Parts(codec))
    config, audio, defaults = family.config, family.config.codec, family.defaults({})
    lm, decoder = family.network("lm"), family.network("codec")
    if repository.revision is None:  # in a folder the headers are free to read
        lm.checked_tensors()
        decoder.checked_tensors()
    lm_size, codec_size = (
        sum(math.prod(box.value.shape) for box in n.parameters.values()) for n in (lm, decoder)
    )
    in_bfloat16, in_float32 = ((width * lm_size + 4 * codec_size) / 1e6 for width in (2, 4))
    shown = (
        "cfg_scale",
        "temperature",
        "top_k",
        "top_p",
        "repetition_penalty",
        "max_steps",
        "seed",
    )
    facts = {
        "model": f"{repository.name} {repository.revision or ''}".strip(),
        "family": family.name,
        "backbone": _describe(config.lm.backbone),
        "vocabulary": f"{config.lm.vocab_size:,}",
        "parameters": f"{lm_size:,} in the language model, {codec_size:,} in the codec's decoder",
        "weights": f"about {in_bfloat16:,.0f} MB in bfloat16, {in_float32:,.0f} MB in float32"
        + ", less as stored quantized" * any(source.packing for source in lm.names.values()),
        "audio": f"{audio.sample_rate} Hz, {audio.sample_rate / audio.hop:.4g} frames a second",
        "context": f"{config.max_context:,} tokens",
        "long text": f"in pieces of about {config.piece_chars} characters",
        "defaults": ", ".join(f"{name} {defaults[name]}" for name in shown if name in defaults),
        "voices": ", ".join(name for name in defaults if name in VOICE_OPTIONS) or "its own only",
    }
    for name, value in facts.items():
        click.echo(f"{name:<12}{value}")


def _describe(backbone: BackboneConfig) -> str:
    parts = (
        part for layer in backbone.layers for part in (layer.mixer, layer.feed_forward) if part
    )
    kinds = Counter(type(part).__name__.removesuffix("Config") for part in parts)
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    return f"{len(backbone.layers)} layers of width {backbone.width}: {listed}"
