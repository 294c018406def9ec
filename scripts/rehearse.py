"""Rehearse the first use of releases, from empty caches, with random weights of the real size.

    python -m scripts.rehearse audex-2b outetts-0.6b ming-0.5b

Standard output gets a Markdown table of time and peak memory. `docs/loading.md` has the method.
"""

import shlex
import tempfile
from pathlib import Path

import click
from tabulate import tabulate

from audex_jax.recognition.whisper import DEFAULT_WHISPER
from scripts.rehearsal.layouts import LAYOUTS
from scripts.rehearsal.measuring import Usage
from scripts.rehearsal.scenarios import RehearsalError, evaluating, rehearse, speaking

EVALUATED = "audex-2b"


@click.command(help=__doc__)
@click.argument("aliases", nargs=-1, type=click.Choice(list(LAYOUTS)))
@click.option("--speak/--no-speak", default=True, help="Rehearse `audex-jax speak`.")
@click.option("--eval/--no-eval", "evaluate", default=True, help=f"And eval.cer, for {EVALUATED}.")
@click.option("--judge", default=DEFAULT_WHISPER, show_default=True, help="A Whisper's hub id.")
@click.option("--small", is_flag=True, help="One layer to a stack, and a narrower Audex.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path(tempfile.gettempdir(), "rehearsal"),
    show_default=True,
    help="Where the releases are written, and kept for the next rehearsal.",
)
def main(
    aliases: tuple[str, ...], speak: bool, evaluate: bool, judge: str, small: bool, folder: Path
) -> None:
    aliases = aliases or tuple(LAYOUTS)
    scenarios = [speaking(alias) for alias in aliases] if speak else []
    if evaluate and EVALUATED in aliases:
        scenarios.append(evaluating(EVALUATED, judge))
    if not scenarios:
        raise click.UsageError("these flags leave nothing to rehearse")

    rows, faults = [], []
    for scenario in scenarios:
        click.echo(f"\n$ python -m {shlex.join(scenario.command)}", err=True)
        try:
            usage = rehearse(scenario, folder, small).usage()
        except RehearsalError as error:
            faults.append(f"{scenario.title}: {error}")
        else:
            cells = {phase: _cell(usage[phase]) for phase in usage}
            rows.append({"command": scenario.title, **cells})
    click.echo(tabulate(rows, "keys", "github"))
    if faults:
        raise click.ClickException("; ".join(faults))


def _cell(usage: Usage) -> str:
    return f"{usage.seconds:.0f} s, {usage.peak_bytes / 1e9:.1f} GB"


if __name__ == "__main__":
    main()
