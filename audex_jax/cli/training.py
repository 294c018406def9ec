"""The commands that train a model."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

import audex_jax
from audex_jax.cli.flags import (
    load_model,
    manifest_flags,
    model_flags,
    output_folder,
    sampling_flags,
    stacked,
    voice_flags,
)
from audex_jax.cli.sections import flag_in, sectioned_command
from audex_jax.cli.weights import report_size
from audex_jax.common.files import check_new_folder
from audex_jax.data.records import ManifestOptions
from audex_jax.training.data import HELD_OUT, read_rows
from audex_jax.training.posttraining import BETAS, EPSILON, GROUP_SIZE
from audex_jax.training.recipe import NULL_SHARE, Recipe
from audex_jax.training.record import PLOT

_method = flag_in("Post-training")
training_flags = stacked(
    click.argument("manifest"),
    output_folder("Where to train or resume."),
    click.option("--export", metavar="DIR", help="Also write the result in the published layout."),
    click.option(
        "--validation",
        default=str(HELD_OUT),
        show_default=True,
        help="A manifest, or a share to hold out.",
    ),
    click.option("--steps", type=int, help=f"Steps of the optimiser. [default: {Recipe.steps}]"),
    click.option("--full", is_flag=True, help="Train all weights, rather than a LoRA."),
    click.option("--rank", type=int, help=f"Of the LoRA. [default: {Recipe.rank}]"),
    click.option(
        "--target", "targets", multiple=True, metavar="GLOB", help="Matrices that get a LoRA."
    ),
    click.option(
        "--learning-rate",
        "--lr",
        type=float,
        help="At the schedule's peak.",
    ),
    click.option(
        "--batch-size", type=int, help=f"Rows in one pass. [default: {Recipe.batch_size}]"
    ),
    click.option("--accumulate", type=int, help="Passes in one step. [default: 1]"),
    click.option("--remat", is_flag=True, help="Save memory by computing each layer twice."),
    click.option(
        "--save-every", type=int, help=f"Steps between checkpoints. [default: {Recipe.save_every}]"
    ),
    click.option(
        "--seed", type=int, help="Of the order of rows and of the first weights. [default: 0]"
    ),
    click.option("--keep", type=int, help=f"Checkpoints to keep. [default: {Recipe.keep}]"),
    click.option(
        "--validation-samples",
        type=int,
        help=f"Held-out rows to speak and judge. [default: {Recipe.validation_samples}]",
    ),
    click.option("--judge", help="The Whisper that hears them. [default: whisper-small]"),
    manifest_flags,
    model_flags,
    voice_flags,
)


def _weighted(context: click.Context, flag: click.Parameter, text: str) -> Any:
    try:
        pairs = [part.strip().partition("=") for part in text.split(",")]
        weights = {
            pkgutil.resolve_name(name) if ":" in name else name: float(weight or 1)
            for name, _, weight in pairs
        }
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(f"{error}; write it like cer=1,mos=0.2") from None
    return next(iter(weights)) if list(weights.values()) == [1] else weights


@sectioned_command
@training_flags
@click.option(
    "--null-dropout",
    type=float,
    help=f"Share of rows that learn guidance's null condition. [default: {NULL_SHARE}]",
)
def finetune(**flags: Any) -> None:
    """Train a model on the rows of MANIFEST.

    Each row has a text and its audio or frames. Run the same command again to resume it. Then
    speak with --adapter DIR.
    """
    _train(audex_jax.finetune, **flags)


@sectioned_command
@training_flags
@_method("--method", type=click.Choice(list(BETAS)), default="grpo", show_default=True)
@_method(
    "--reward",
    default="cer",
    show_default=True,
    callback=_weighted,
    help="A metric, your own module:function, or a mix such as cer=1,mos=0.2.",
)
@_method("--group-size", default=GROUP_SIZE, show_default=True, help="Takes of each prompt.")
@_method(
    "--beta",
    type=float,
    help=f"KL weight, or DPO's beta. [default: {BETAS['grpo']}, {BETAS['dpo']}]",
)
@_method("--epsilon", default=EPSILON, show_default=True, help="GRPO's clipping range.")
@_method("--num-iterations", default=1, show_default=True, help="Updates on each step's rollouts.")
@_method("--lowest-reward", type=float, help="What a silent, cut-off or failed take gets.")
@sampling_flags(without=("seed", "split", "retries", "best_of", "select"))
def posttrain(**flags: Any) -> None:
    """Train a model toward a reward, on its own takes of the texts in MANIFEST.

    For DPO, rows may instead have the fields preferred and rejected. Run the same command again to
    resume it. Then speak with --adapter DIR.
    """
    _train(audex_jax.posttrain, **flags)


def _train(
    train: Callable[..., audex_jax.Finetuned],
    manifest: str,
    output: str,
    export: str | None,
    validation: str,
    **flags: Any,
) -> None:
    Recipe.of({field.name: flags.get(field.name) for field in fields(Recipe)})
    if export:
        check_new_folder(export)
    how = ManifestOptions(*map(flags.pop, ("format", "text_column", "encoding")))
    rows = read_rows(manifest, how, prompts=(prompts := train is audex_jax.posttrain))
    is_share = re.fullmatch(r"\d*\.?\d+", validation)
    held_out = float(validation) if is_share else read_rows(validation, how, prompts=prompts)
    if flags["fsdp"] is None:  # rollouts would gather the weights at every step
        flags["fsdp"] = not prompts
    tts = load_model(flags)
    if export:
        tts.check_export(export)
    result = train(tts, rows, output, validation=held_out, **flags)
    click.echo(f"{result}\nPlot: {Path(output, PLOT)}\nTo speak with it: --adapter {output}")
    if export:
        report_size(result.tts.export(export))
