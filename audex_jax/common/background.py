"""Calling a function while the caller does something else."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import jax

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> Future[T]:
    """Start `function` in a daemon thread. An executor's thread would hold up the exit."""
    future: Future[T] = Future()
    default_device = jax.config.values["jax_default_device"]

    def run() -> None:
        try:
            with jax.default_device(default_device):  # the setting is per thread
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="audex-jax-background", daemon=True).start()
    return future
