"""The position-wise feed-forward layer."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from modeling.config import Activation, MLPConfig
from modeling.weights import Dense

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def hidden_units(
    config: MLPConfig, project: Callable[[str], Float[Array, "*rows F"]]
) -> Float[Array, "*rows F"]:
    """Activate the projections named `up` and, if gated, `gate`."""
    activate = ACTIVATIONS[config.activation]
    return activate(project("gate")) * project("up") if config.gated else activate(project("up"))


class MLP(nn.Module):
    config: MLPConfig
    out_width: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows out"]:
        config = self.config
        hidden = hidden_units(
            config, lambda name: Dense(config.width, ("mlp", "embed"), config.bias, name=name)(x)
        )
        width = self.out_width or x.shape[-1]
        return Dense(width, ("embed", "mlp"), config.bias, name="down")(hidden)
