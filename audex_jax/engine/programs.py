"""Running a module under `jit`."""

from typing import Any

import jax

from modeling.weights import COMPILER_OPTIONS, Params


@jax.jit(static_argnums=0, static_argnames="method", compiler_options=COMPILER_OPTIONS)
def apply_module(module: Any, params: Params, *inputs: Any, method: str | None = None) -> Any:
    return module.apply({"params": params}, *inputs, method=method)
