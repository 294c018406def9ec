"""`python -m eval.export`: a table or a figure of stored results, for a paper."""

from pathlib import Path

import click

from audex_jax.cli import running
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.files import write_whole
from eval.results import load_results

FIGURE_FORMATS = ("pdf", "svg", "png")


@sectioned_command
@click.argument("folder", metavar="DIR")
@click.argument("file")
@click.option("--metrics", metavar="NAME,...", help="[default: all in a table, cer in a figure]")
def command(folder: str, file: str, metrics: str | None) -> None:
    """Write the results in DIR to FILE, which ends in .tex, .pdf, .svg or .png.

    A figure of one metric is a heat map. One of two metrics shows the Pareto front.
    """
    results = load_results(folder)
    file_format = Path(file).suffix[1:].lower()
    names = [name.strip() for name in metrics.split(",")] if metrics else []
    if file_format == "tex":
        write_whole(file, results.to_latex(names or None))
    elif file_format not in FIGURE_FORMATS or len(names) > 2:
        raise click.UsageError("write a .tex table, or a .pdf, .svg or .png of one or two metrics")
    else:
        figure = results.plot(*names) if len(names) == 2 else results.heatmap(*names)
        write_whole(file, figure.encoded(file_format, dpi=300))
    click.echo(file)


if __name__ == "__main__":
    running.run(command, "python -m eval.export")
