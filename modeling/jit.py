"""`jax.jit` with the compiler options of the platform that a program runs on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax

# On a CPU, XLA gathers from a bfloat16 weight by way of float32. Left in a loop, the conversion
# fuses with the gather; moved out of it, it would copy every expert and the whole embedding.
COMPILER_OPTIONS = {"cpu": {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}}

_interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepting(interceptor: Callable[..., Any]) -> Iterator[None]:
    """Answer this thread's calls of a `PlatformJit` with `interceptor(jitted, *arguments)`."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


class PlatformJit:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        @cache
        def on(platform: str) -> Any:
            return jax.jit(function, compiler_options=COMPILER_OPTIONS.get(platform), **options)

        self.on, self.__doc__ = on, function.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        jitted = self.on(jax.default_backend())
        if interceptor := _interceptor.get():
            return interceptor(jitted, *arguments, **keywords)
        return jitted(*arguments, **keywords)
