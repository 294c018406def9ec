"""`jax.jit` with the compiler options of the platform that a program runs on."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

# On a CPU, XLA gathers from a bfloat16 weight by way of float32. Left in a loop, the conversion
# fuses with the gather; moved out of it, it would copy every expert and the whole embedding.
COMPILER_OPTIONS = {"cpu": {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}}


class PlatformJit:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        @cache
        def on(platform: str) -> Any:
            return jax.jit(function, compiler_options=COMPILER_OPTIONS.get(platform), **options)

        self.on, self.__doc__ = on, function.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.on(jax.default_backend())(*arguments, **keywords)
