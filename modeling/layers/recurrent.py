"""The recurrent mixers, Mamba-2 and Gated DeltaNet."""

from dataclasses import replace
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.config import DeltaConfig, MambaConfig, RecurrentConfig
from modeling.layers.norms import RMSNorm
from modeling.ops.delta import DeltaInputs, gated_delta
from modeling.ops.linear import Norm, input_dtype, linear, project
from modeling.ops.mamba import mamba
from modeling.ops.recurrences import RecurrentState, RecurrentWeights
from modeling.weights import Dense, Initializer, parameter

BY_GROUP = ("groups",)


class Recurrence(nn.Module):
    """The base of the recurrent mixers, which `run_branch` divides by whole groups."""

    config: RecurrentConfig

    @property
    def units(self) -> dict[str, int]:
        return {"groups": self.config.groups}

    @nn.nowrap
    def divided(self, count: int) -> Self:
        heads, groups = self.config.heads // count, self.config.groups // count
        return self.clone(config=replace(self.config, heads=heads, groups=groups))


class Mamba(Recurrence):
    """A Mamba-2 mixer, with its input and output projections."""

    config: MambaConfig
    norm_eps: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        state: RecurrentState | None = None,
        n_valid: Int[Array, " B"] | None = None,
        norm: Norm | None = None,
        residual: Float[Array, "B T D"] | None = None,
    ) -> tuple[Float[Array, "B T D"], RecurrentState]:
        config = self.config
        batch, length, width = x.shape
        inner = config.groups * config.group_width
        features = inner + config.groups * config.group_conv_width + config.heads
        in_proj = Dense(features, ("groups", "embed"), config.bias, name="in").weights(width)
        out_proj = Dense(width, ("embed", "groups"), config.bias, name="out").weights(inner)
        (projected,) = project(x, [in_proj], norm)
        y, state = mamba(
            projected.reshape(batch, length, config.groups, -1),
            state or RecurrentState.empty(config, batch),
            jnp.full(batch, length) if n_valid is None else n_valid,
            _recurrent_weights(self, config, config.conv_bias),
            parameter(self, "skip", (config.heads,), BY_GROUP, nn.initializers.ones),
            Norm(parameter(self, "gain", (inner,), BY_GROUP, nn.initializers.ones), self.norm_eps),
            config=config,
            dtype=input_dtype(out_proj.weight),
        )
        return linear(y, out_proj, residual), state


class GatedDelta(Recurrence):
    """A Gated DeltaNet mixer, with its input and output projections."""

    config: DeltaConfig
    norm_eps: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        state: RecurrentState | None = None,
        n_valid: Int[Array, " B"] | None = None,
        norm: Norm | None = None,
        residual: Float[Array, "B T D"] | None = None,
    ) -> tuple[Float[Array, "B T D"], RecurrentState]:
        config = self.config
        batch, length, width = x.shape
        channels = config.groups * config.group_conv_width
        inner = config.groups * config.group_width
        sizes = {"in": channels, "gate": inner, "step": config.heads, "strength": config.heads}
        layers = [
            Dense(size, ("groups", "embed"), name=name).weights(width)
            for name, size in sizes.items()
        ]
        out_proj = Dense(width, ("embed", "groups"), name="out").weights(inner)
        y, state = gated_delta(
            DeltaInputs(*project(x, layers, norm)),
            state or RecurrentState.empty(config, batch),
            jnp.full(batch, length) if n_valid is None else n_valid,
            _recurrent_weights(self, config, has_bias=False),
            RMSNorm(self.norm_eps, name="norm").weights(config.head_dim),
            config=config,
            dtype=input_dtype(out_proj.weight),
        )
        return linear(y, out_proj, residual), state


def _recurrent_weights(
    module: nn.Module, config: RecurrentConfig, has_bias: bool
) -> RecurrentWeights:
    """Declare in `module` the parameters of the short convolution and of the decay."""
    channels = config.groups * config.group_conv_width
    conv_shape = (channels, config.conv_kernel)
    conv = parameter(module, "conv", conv_shape, ("groups", None), nn.initializers.normal(0.3))
    conv_bias = None
    if has_bias:
        conv_bias = parameter(module, "conv_bias", (channels,), BY_GROUP, nn.initializers.zeros)
    step_bias = parameter(module, "step_bias", (config.heads,), BY_GROUP, _log_uniform(1e-3, 1e-1))
    log_rate = parameter(module, "log_rate", (config.heads,), BY_GROUP, _log_uniform(1, 16))
    return RecurrentWeights(conv, conv_bias, step_bias, log_rate)


def _log_uniform(low: float, high: float) -> Initializer:
    """An initialiser of logarithms, uniform between those of `low` and `high`."""
    return lambda key, shape: jax.random.uniform(
        key, shape, minval=np.log(low), maxval=np.log(high)
    )
