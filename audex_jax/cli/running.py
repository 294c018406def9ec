"""Running a command, so that an error which the user can mend is one line."""

import io
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import audex_jax
from audex_jax.backend.devices import claim_gpu_share
from audex_jax.common.hosts import watching


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    click.echo(f"warning: {message}", err=True)


def run(command: click.Command, name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `command`. An error that the user can mend is one line and exit status 2."""
    claim_gpu_share()
    handler, logger = logging.StreamHandler(), logging.getLogger("audex_jax")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a transcript may hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with warnings.catch_warnings(), watching():
            warnings.showwarning = _show_warning
            status = command.main(arguments, name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        status = 2
    except (audex_jax.AudexError, click.ClickException, OSError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"{name}: error: {' '.join(message.splitlines())}", err=True)
        status = 2
    except click.Abort:
        status = 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    sys.exit(status or 0)
