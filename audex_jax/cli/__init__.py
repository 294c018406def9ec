"""The `audex-jax` command."""

from collections.abc import Sequence
from typing import NoReturn

import click

import audex_jax
from audex_jax.cli import (
    catalogue,
    doctor,
    listening,
    running,
    serving,
    speaking,
    training,
    weights,
)
from audex_jax.cli.sections import CONTEXT


@click.group(context_settings=CONTEXT)
@click.version_option(audex_jax.__version__)
def commands() -> None:
    """LLM speech synthesisers on one JAX engine. To evaluate one, run `python -m eval.cer`."""


for command in (
    speaking.speak,
    speaking.sound,
    speaking.music,
    speaking.rewrite,
    listening.transcribe,
    listening.chat,
    speaking.voice,
    catalogue.models,
    catalogue.inspect,
    doctor.doctor,
    weights.convert,
    training.finetune,
    training.posttrain,
    weights.export,
    serving.serve,
):
    commands.add_command(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    running.run(commands, "audex-jax", arguments)
