"""The errors that a user can cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class AudexError(Exception):
    """Something about the request or the files is wrong. The message is one line."""


class InputError(AudexError, ValueError):
    """A text, an option or a data file cannot be used."""


class CheckpointError(AudexError):
    """A model's files are missing, damaged, unreachable or of an unknown kind."""


class GenerationError(AudexError):
    """The model ran and produced nothing usable."""

    speech: Any = None  # the take, if it ended without audio


class DeviceMemoryError(AudexError, MemoryError):
    """The device had no memory for a request, which says nothing about the model's speech."""


class TrainingError(AudexError):
    """Training cannot go on."""


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Prefix an `InputError` from the block with `origin`, such as a file and a line."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
