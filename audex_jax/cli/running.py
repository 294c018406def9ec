"""Running a command, so that an error which the user can mend is one line."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from audex_jax.backend.devices import claim_gpu_share
from audex_jax.common.errors import AudexError
from audex_jax.common.hosts import watching

ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


def run(command: click.Command, name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `command`. An error that the user can mend is one line and exit status 2."""
    claim_gpu_share()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a transcript may hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _plain_logs_and_warnings(), watching():
            status = command.main(arguments, name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        status = ERROR_STATUS
    except (AudexError, click.ClickException, OSError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"{name}: error: {' '.join(message.splitlines())}", err=True)
        status = ERROR_STATUS
    except click.Abort:
        status = INTERRUPTED_STATUS
    sys.exit(status or 0)


def warn(message: object) -> None:
    """Print a warning on standard error."""
    click.echo(f"warning: {message}", err=True)


@contextmanager
def _plain_logs_and_warnings() -> Iterator[None]:
    """Print our log records and Python's warnings as bare lines on standard error."""
    logger = logging.getLogger("audex_jax")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    warn(message)
