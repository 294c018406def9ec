"""Running a module under `jit`."""

import jax

from audex_jax.backend.compiled import use_compile_cache
from audex_jax.backend.cpu import use_kernel
from modeling.jit import PlatformJit
from modeling.weights import call

apply_module = PlatformJit(call, static_argnums=0, static_argnames="method")


def prepare_jax() -> None:
    """Switch on the cache of compiled programs and, on a CPU, the native kernel."""
    use_compile_cache()
    if jax.default_backend() == "cpu":
        use_kernel()
