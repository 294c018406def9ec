"""Help in sections, since a command that runs a model has some fifty flags."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class _Flag(click.Option):
    def __init__(self, *names: Any, section: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.section = section


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(ctx):
            if record := flag.get_help_record(ctx):
                sections.setdefault(getattr(flag, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def flag_in(section: str) -> Callable[..., Callable[[Any], Any]]:
    """`click.option`, for a flag that is listed under `section`."""
    return partial(click.option, cls=_Flag, section=section)


def sectioned_command(function: Callable[..., Any]) -> click.Command:
    return click.command(cls=_Command, context_settings=CONTEXT)(function)
