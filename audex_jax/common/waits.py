"""Saying what a long wait is for. A short one passes in silence."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

QUIET_SECONDS = 3.0

log = logging.getLogger(__name__)


def say_later(reason: str, still_applies: Callable[[], bool] = lambda: True) -> threading.Timer:
    """Log `reason` once the wait has become long, unless the returned timer is cancelled first."""

    def say() -> None:
        if still_applies():
            with tqdm.external_write_mode(sys.stderr):  # or it would run on from a progress bar
                log.warning("%s...", reason)  # the level that reaches stderr with no set-up

    timer = threading.Timer(QUIET_SECONDS, say)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def waiting(reason: str) -> Iterator[None]:
    """Say `reason` if the block takes long."""
    timer = say_later(reason)
    try:
        yield
    finally:
        timer.cancel()
