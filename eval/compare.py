"""`python -m eval.compare`: is one results folder better than another?"""

import click

from audex_jax.cli import running
from audex_jax.cli.sections import sectioned_command
from eval.results import difference_between


@sectioned_command
@click.argument("first")
@click.argument("second")
def command(first: str, second: str) -> None:
    """Print SECOND less FIRST, with paired 95% intervals and p-values. Both are results folders."""
    click.echo(difference_between(first, second))


if __name__ == "__main__":
    running.run(command, "python -m eval.compare")
