"""The `audex-jax` command."""

from collections.abc import Sequence
from typing import NoReturn

import click

import audex_jax
from audex_jax.cli import (
    catalogue,
    doctor,
    evaluation,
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
    """LLM speech synthesisers on one JAX engine."""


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
    training.prepare,
    training.finetune,
    training.posttrain,
    weights.export,
    serving.serve,
    *evaluation.COMMANDS,
):
    commands.add_command(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `audex-jax` with these arguments, or with the process's, and exit."""
    running.run(commands, "audex-jax", arguments)
