"""Help in sections, since a command that runs a model has some fifty flags."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class _SectionedOption(click.Option):
    """An option that knows the title under which the help lists it."""

    def __init__(self, *names: Any, section: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.section = section


class _SectionedCommand(click.Command):
    """A command whose help groups the options by section, with all others under "Options"."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(ctx):
            if record := flag.get_help_record(ctx):
                title = flag.section if isinstance(flag, _SectionedOption) else "Options"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def flag_in(section: str) -> Callable[..., Callable[[Any], Any]]:
    """`click.option`, for a flag that is listed under `section`."""
    return partial(click.option, cls=_SectionedOption, section=section)


def sectioned_command(function: Callable[..., Any]) -> click.Command:
    """`click.command`, with its help in sections."""
    return click.command(cls=_SectionedCommand, context_settings=CONTEXT)(function)
