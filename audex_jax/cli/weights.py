"""The commands that write a model's weights."""

from pathlib import Path
from typing import Any

import click

from audex_jax.cli.flags import load_model, model_flags, output_folder
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.files import check_new_folder


@sectioned_command
@click.argument("source", metavar="[MODEL]", required=False)
@output_folder()
@model_flags
def convert(source: str | None, output: str, **flags: Any) -> None:
    """Save MODEL, quantized or sharded, for --model to open."""
    check_new_folder(output)
    if source:
        flags["model"] = source
    tts = load_model(flags)
    folder = tts.convert(output)
    report_size(folder)


@sectioned_command
@output_folder()
@click.option("--float32", is_flag=True, help="Store float32 where the release has bfloat16.")
@click.option("--peft", is_flag=True, help="Write only the LoRA, in PEFT's format.")
@model_flags
def export(output: str, float32: bool, peft: bool, **flags: Any) -> None:
    """Merge --adapter into --model, for other engines to read."""
    if peft and not flags["adapter"]:
        raise click.UsageError("--peft writes a LoRA, so it needs --adapter")
    check_new_folder(output)
    tts = load_model(flags)
    if peft:
        folder = tts.save_adapter(output, format="peft")
    else:
        folder = tts.export(output, "float32" if float32 else "auto")
    report_size(folder)


def report_size(folder: Path) -> None:
    """Print the size of all the files in `folder`."""
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    click.echo(f"{folder}: {size / 1e6:,.1f} MB")
