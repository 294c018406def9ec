"""Running a module under `jit`."""

import jax

from modeling.weights import COMPILER_OPTIONS, call

apply_module = jax.jit(
    call, static_argnums=0, static_argnames="method", compiler_options=COMPILER_OPTIONS
)
