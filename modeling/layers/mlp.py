"""The position-wise feed-forward layer."""

from typing import Self

import flax.linen as nn
from jaxtyping import Array, Float

from modeling.config import MLPConfig
from modeling.ops.linear import Linear, Norm, mlp
from modeling.weights import Dense


def inner_names(config: MLPConfig) -> tuple[str, ...]:
    """The names of the projections that come before the activation."""
    return ("gate", "up") if config.gated else ("up",)


class FeedForward(nn.Module):
    """The base of `MLP` and `MoE`, with what `run_branch` needs to divide them.

    They take their sizes from their weights, so a shard needs no other config.
    """

    @property
    def units(self) -> dict[str, int]:
        return {}

    @nn.nowrap
    def divided(self, count: int) -> Self:
        return self


class MLP(FeedForward):
    """A feed-forward network, with an optional norm before it and residual after it."""

    config: MLPConfig
    out_width: int | None = None

    @nn.compact
    def weights(self, width: int) -> tuple[list[Linear], Linear]:
        """The inner projections and the down projection, for an operation that fuses them."""
        config = self.config
        inner = [
            Dense(config.intermediate_size, ("mlp", "embed"), config.bias, name=name).weights(width)
            for name in inner_names(config)
        ]
        down = Dense(self.out_width or width, ("embed", "mlp"), config.bias, name="down")
        return inner, down.weights(config.intermediate_size)

    def __call__(
        self,
        x: Float[Array, "*rows D"],
        norm: Norm | None = None,
        residual: Float[Array, "*rows out"] | None = None,
    ) -> Float[Array, "*rows out"]:
        inner, down = self.weights(x.shape[-1])
        return mlp(x, inner, down, norm, residual, activation=self.config.activation)
