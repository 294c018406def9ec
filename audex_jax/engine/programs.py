"""The functions of `sampling.step`, compiled as the engine runs them.

Each program donates the state that it is given, so the caller must not use that again. `prefill`
and `decode_block` also take the platform's compiler options, which JAX refuses inside another
`jit`. Code that composes these steps calls `sampling.step` itself.
"""

import inspect

import jax

from modeling.jit import PlatformJit
from sampling import step

prefill = PlatformJit(inspect.unwrap(step.prefill), static_argnums=0, donate_argnums=2)
decode_block = PlatformJit(step.decode_block, static_argnums=0, donate_argnums=2)
insert = jax.jit(step.insert, static_argnums=0, donate_argnums=1)
