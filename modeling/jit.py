"""`jax.jit` with the compiler options of the platform that a program runs on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
    """A jitted function that takes its platform's compiler options.

    JAX refuses such options inside another `jit`, so this is for outermost programs only.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self.__doc__ = function.__doc__
        self._function = function
        self._jit_options = jit_options
        self._by_platform: dict[str, Any] = {}

    def on(self, platform: str) -> Any:
        """Return the `jax.jit` for `platform`, which can also be traced or lowered."""
        if platform not in self._by_platform:
            self._by_platform[platform] = jax.jit(
                self._function, compiler_options=COMPILER_OPTIONS.get(platform), **self._jit_options
            )
        return self._by_platform[platform]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        jitted = self.on(jax.default_backend())
        if interceptor := _interceptor.get():
            return interceptor(jitted, *arguments, **keywords)
        return jitted(*arguments, **keywords)
