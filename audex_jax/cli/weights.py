"""The commands that write a model's weights."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

import audex_jax
from audex_jax.cli.flags import load_model, manifest_flags, model_flags, output_folder, voice_flags
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.files import check_new_folder
from audex_jax.data.records import Reading
from audex_jax.training.data import read_rows
from audex_jax.training.finetuning import HELD_OUT
from audex_jax.training.recipe import FULL_RATE, LORA_RATE, NULL_SHARE, Recipe
from audex_jax.training.record import PLOT


@sectioned_command
@click.argument("source", metavar="[MODEL]", required=False)
@output_folder()
@model_flags
def convert(source: str | None, output: str, **flags: Any) -> None:
    """Save MODEL, quantized or sharded, for --model to open."""
    check_new_folder(output)
    _report(load_model(flags | {"model": source or flags["model"]}).convert(output))


@sectioned_command
@click.argument("manifest")
@output_folder("Where to train or resume.")
@click.option("--export", metavar="DIR", help="Also write the result in the published layout.")
@click.option(
    "--validation",
    default=str(HELD_OUT),
    show_default=True,
    help="A manifest, or a share to hold out.",
)
@click.option("--steps", type=int, help=f"Steps of the optimiser. [default: {Recipe.steps}]")
@click.option("--full", is_flag=True, help="Train all weights, rather than a LoRA.")
@click.option("--rank", type=int, help=f"Of the LoRA. [default: {Recipe.rank}]")
@click.option(
    "--target", "targets", multiple=True, metavar="GLOB", help="Matrices that get a LoRA."
)
@click.option(
    "--learning-rate",
    "--lr",
    type=float,
    help=f"[default: {LORA_RATE}, or {FULL_RATE} with --full]",
)
@click.option("--batch-size", type=int, help=f"Rows in one pass. [default: {Recipe.batch_size}]")
@click.option("--accumulate", type=int, help="Passes in one step. [default: 1]")
@click.option("--remat", is_flag=True, help="Save memory by computing each layer twice.")
@click.option(
    "--null-dropout",
    type=float,
    help=f"Share of rows that learn guidance's null condition. [default: {NULL_SHARE}]",
)
@click.option(
    "--save-every", type=int, help=f"Steps between checkpoints. [default: {Recipe.save_every}]"
)
@click.option(
    "--seed", type=int, help="Of the order of rows and of the first weights. [default: 0]"
)
@manifest_flags
@model_flags
@voice_flags
def finetune(manifest: str, output: str, export: str | None, validation: str, **flags: Any) -> None:
    """Train a model on the rows of MANIFEST.

    Each row has a text and its audio or frames. Run the same command again to resume it. Then
    speak with --adapter DIR.
    """
    Recipe.of({field.name: flags[field.name] for field in fields(Recipe)})
    if export:
        check_new_folder(export)
    how = Reading(*map(flags.pop, ("format", "text_column", "encoding")))
    rows = read_rows(manifest, how)
    is_share = re.fullmatch(r"\d*\.?\d+", validation)
    held_out = float(validation) if is_share else read_rows(validation, how)
    tts = load_model(flags)
    if export:
        tts.check_export(export)
    result = audex_jax.finetune(tts, rows, output, validation=held_out, **flags)
    click.echo(f"{result}\nPlot: {Path(output, PLOT)}\nTo speak with it: --adapter {output}")
    if export:
        _report(result.tts.export(export))


@sectioned_command
@output_folder()
@click.option("--float32", is_flag=True, help="Store float32 where the release has bfloat16.")
@model_flags
def export(output: str, float32: bool, **flags: Any) -> None:
    """Merge --adapter into --model, for other engines to read."""
    check_new_folder(output)
    _report(load_model(flags).export(output, "float32" if float32 else "auto"))


def _report(folder: Path) -> None:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    click.echo(f"{folder}: {size / 1e6:,.1f} MB")
