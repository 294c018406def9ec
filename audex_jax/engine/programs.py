"""Running a module under `jit`."""

import jax

from audex_jax.engine.compiled import use_compile_cache
from audex_jax.kernel import use_kernel
from modeling.weights import COMPILER_OPTIONS, call

apply_module = jax.jit(
    call, static_argnums=0, static_argnames="method", compiler_options=COMPILER_OPTIONS
)


def prepare_jax() -> None:
    use_compile_cache()
    if jax.default_backend() == "cpu":
        use_kernel()
