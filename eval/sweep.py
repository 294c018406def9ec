"""`python -m eval.sweep`: every combination of some options, with error bars."""

from typing import Any

import click

from audex_jax.cli import running
from audex_jax.cli.sections import sectioned_command
from audex_jax.options.presets import PRESET_FILE
from eval.command import evaluate, evaluation_flags


@sectioned_command
@evaluation_flags
def command(**flags: Any) -> int:
    """Compare settings: give any sampling option several values, as in --cfg 1,1.5,2.

    Options that are not swept stay fixed. Run the same command again to resume it, or give
    more values and the same --out to extend it. The exit status is 1 if a gate fails that you
    gave as --gate, --max-cer or --anchors.
    """
    results = evaluate(flags, is_sweep=True)
    preset = results.folder / PRESET_FILE
    if preset.is_file():
        click.echo(f"To speak with the leading cell: --preset {preset}")
    return results.exit_status


if __name__ == "__main__":
    running.run(command, "python -m eval.sweep")
