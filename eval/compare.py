"""`python -m eval.compare`: is one results folder better than another?"""

import click

from audex_jax.cli import running
from eval.comparison import difference_between


@click.command(context_settings=running.CONTEXT)
@click.argument("first")
@click.argument("second")
def command(first: str, second: str) -> None:
    """Print SECOND less FIRST, with paired 95% intervals. Both are results folders."""
    click.echo(difference_between(first, second))


if __name__ == "__main__":
    running.run(command, "python -m eval.compare")
