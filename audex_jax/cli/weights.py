"""The commands that write a model's weights."""

from typing import Any

import click

from audex_jax.cli.flags import load_model, model_flags
from audex_jax.files import check_new_folder


@click.command()
@click.argument("source", metavar="[MODEL]", required=False)
@click.option("--output", "--out", "-o", required=True, metavar="DIR", help="A new folder.")
@model_flags
def convert(source: str | None, output: str, **flags: Any) -> None:
    """Save MODEL, quantized or sharded, as a checkpoint that --model opens."""
    check_new_folder(output)
    folder = load_model(flags | {"model": source or flags["model"]}).convert(output)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    click.echo(f"{output}: {size / 1e6:,.1f} MB")
