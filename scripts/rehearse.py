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
from scripts.rehearsal.measuring import PhaseUsage
from scripts.rehearsal.scenarios import RehearsalError, eval_scenario, rehearse, speak_scenario

EVALUATED_ALIAS = "audex-2b"


@click.command(help=__doc__)
@click.argument("aliases", nargs=-1, type=click.Choice(list(LAYOUTS)))
@click.option("--speak/--no-speak", default=True, help="Rehearse `audex-jax speak`.")
@click.option(
    "--eval/--no-eval", "evaluate", default=True, help=f"And eval.cer, for {EVALUATED_ALIAS}."
)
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
    scenarios = [speak_scenario(alias) for alias in aliases] if speak else []
    if evaluate and EVALUATED_ALIAS in aliases:
        scenarios.append(eval_scenario(EVALUATED_ALIAS, judge))
    if not scenarios:
        raise click.UsageError("these flags leave nothing to rehearse")

    rows, failures = [], []
    for scenario in scenarios:
        click.echo(f"\n$ python -m {shlex.join(scenario.command)}", err=True)
        try:
            by_phase = rehearse(scenario, folder, small).usage()
        except RehearsalError as error:
            failures.append(f"{scenario.title}: {error}")
        else:
            cells = {phase: _format_usage(usage) for phase, usage in by_phase.items()}
            rows.append({"command": scenario.title, **cells})
    click.echo(tabulate(rows, "keys", "github"))
    if failures:
        raise click.ClickException("; ".join(failures))


def _format_usage(usage: PhaseUsage) -> str:
    return f"{usage.seconds:.0f} s, {usage.peak_bytes / 1e9:.1f} GB"


if __name__ == "__main__":
    main()
