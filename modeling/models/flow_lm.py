"""A language model that reads and predicts patches of continuous latents, by flow matching."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.backbone import Backbone
from modeling.config import AttentionConfig, LMConfig, MLPConfig
from modeling.layers.attention import OpenAttention
from modeling.layers.mlp import MLP
from modeling.layers.norms import RMSNorm
from modeling.ops.linear import linear_then_mlp
from modeling.parallel import by_slot, mesh_of
from modeling.remat import checkpointed, has_only_params
from modeling.weights import Dense, Embedding, Params, call, parameter

TIME_FEATURES = 256
NORM_EPS = 1e-6


@dataclass(frozen=True)
class DiTConfig:
    """The sizes of a bidirectional transformer."""

    attention: AttentionConfig
    mlp: MLPConfig
    num_layers: int

    @property
    def hidden_size(self) -> int:
        return self.attention.heads * self.attention.head_dim


@dataclass(frozen=True)
class FlowConfig:
    """The sizes of the flow head and of the aggregator that embeds its patches."""

    velocity: DiTConfig
    aggregator: DiTConfig
    latent_width: int
    patch: int  # latents in a patch
    history: int  # latents that the flow head looks back on
    speaker_width: int


class NotText(IntEnum):
    """The values of a row's token that mark it as something other than text."""

    PATCH = -1
    SPEAKER = -2
    BLANK = -3


class FlowRows(NamedTuple):
    """Input rows. Each row's token says which of its other fields counts, if any."""

    token: Int[Array | np.ndarray, "*rows"]
    patch: Float[Array | np.ndarray, "*rows patch L"]
    speaker: Float[Array | np.ndarray, "*rows S"]
    stop_probability: Float[Array | np.ndarray, "*rows"]  # of a row that was sampled


class DiTLayer(nn.Module):
    """A layer of a `DiT`, which holds its parameters under names that end in `index`."""

    config: DiTConfig
    index: int

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        config = self.config
        width = config.hidden_size
        mixer_norm = RMSNorm(NORM_EPS, name=f"mixer_norm_{self.index}").weights(width)
        mlp_norm = RMSNorm(NORM_EPS, name=f"feed_forward_norm_{self.index}").weights(width)
        attention = OpenAttention(config.attention, name=f"attention_{self.index}")
        mixed, out_proj = attention.mixed(x, mixer_norm)
        inner, down = MLP(config.mlp, name=f"mlp_{self.index}").weights(width)
        return linear_then_mlp(
            mixed, out_proj, x, inner, down, mlp_norm, activation=config.mlp.activation
        )


class DiT(nn.Module):
    """A bidirectional stack over one leading row and some latents."""

    config: DiTConfig
    out_width: int

    @nn.compact
    def __call__(
        self, lead: Float[Array, "B D"], latents: Float[Array, "B T L"], output_rows: slice
    ) -> Float[Array, "B output_rows out"]:
        """Run the stack over `lead` followed by `latents`, and project `output_rows`."""
        params = self.variables.get("params")
        if mesh_of(params) and not self.is_mutable_collection("intermediates"):
            unbound = self.clone(parent=None, name=None)

            def run_shard(params: Params, lead: Array, latents: Array) -> Array:
                return call(unbound, params, lead, latents, output_rows)

            lead = jnp.broadcast_to(lead, (len(latents), lead.shape[1]))
            return by_slot(run_shard, lead, latents, whole=[params])

        config = self.config
        width = config.hidden_size
        x = Dense(width, (None, None), bias=True, name="in")(latents)
        x = jnp.concatenate([jnp.broadcast_to(lead[:, None], x[:, :1].shape), x], axis=1)
        for index in range(config.num_layers):
            # It has tens of rows for each of the backbone's, so a gradient cannot keep its layers.
            if params and has_only_params(self):
                layer = DiTLayer(config, index, parent=None)
                layer_params = {name: params[name] for name in params if name.endswith(f"_{index}")}
                x = checkpointed(partial(call, layer), layer_params, x)
            else:
                layer = DiTLayer(config, index)
                nn.share_scope(self, layer)
                x = layer(x)
            self.sow("intermediates", "residual", x)
        x = RMSNorm(NORM_EPS, name="norm")(x[:, output_rows])
        return Dense(self.out_width, (None, None), bias=True, name="out")(x)


class FlowLM(nn.Module):
    """A backbone with a flow-matching head (a DiT) and a head that says when to stop."""

    config: LMConfig
    flow: FlowConfig

    def setup(self) -> None:
        flow = self.flow
        width = self.config.backbone.hidden_size
        axes = (None, None)
        self.embedding = Embedding(self.config.vocab_size, width)
        self.backbone = Backbone(self.config.backbone)
        self.speaker = Dense(width, axes, bias=True)
        self.stop_head = Dense(2, axes, bias=True)
        self.aggregator = DiT(flow.aggregator, width)
        shape = (1, flow.aggregator.hidden_size)
        self.summary_row = parameter(self, "summary", shape, axes, nn.initializers.zeros)
        self.dit = DiT(flow.velocity, flow.latent_width)
        dit_width = flow.velocity.hidden_size
        self.time = MLP(MLPConfig(dit_width, gated=False, bias=True), out_width=dit_width)
        self.condition = Dense(dit_width, axes, bias=True)

    def aggregate(self, patch: Float[Array, "*rows patch L"]) -> Float[Array, "*rows D"]:
        """Embed each patch of latents as one input of the backbone."""
        patches = patch.reshape(-1, *patch.shape[-2:])
        summary = self.aggregator(self.summary_row, patches, slice(0, 1))
        return summary.reshape(*patch.shape[:-2], -1)

    def embed(self, rows: FlowRows) -> Float[Array, "*rows D"]:
        token = rows.token[..., None]
        return jnp.select(
            [token >= 0, token == NotText.PATCH, token == NotText.SPEAKER],
            [
                self.embedding(jnp.asarray(rows.token)),
                self.aggregate(jnp.asarray(rows.patch)),
                self.speaker(jnp.asarray(rows.speaker)),
            ],
        )

    def stop_logits(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows 2"]:
        return self.stop_head(hidden)

    def embed_time(self, time: Float[Array, "*B"]) -> Float[Array, "B D"]:
        """Embed the flow's time, by sinusoids and an MLP."""
        half = TIME_FEATURES // 2
        rates = np.exp(-np.arange(half) * math.log(10_000) / (half - 1)).astype(np.float32)
        angles = 1000 * jnp.reshape(time, (-1, 1)) * rates
        return self.time(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1))

    def one_velocity(
        self,
        patch: Float[Array, "B patch L"],
        time: Float[Array, "*B"],
        hidden: Float[Array, "B D"],
        history: Float[Array, "B H L"],
    ) -> Float[Array, "B patch L"]:
        """The velocity of a noisy patch at `time`, for the conditional branch alone."""
        lead = self.embed_time(time) + self.condition(hidden)
        latents = jnp.concatenate([history, patch], axis=1)
        return self.dit(lead, latents, slice(-self.flow.patch, None))

    def leads(
        self,
        times: Float[Array, " steps"],
        hidden: Float[Array, "B D"],
        negative: Float[Array, "B D"] | None = None,
    ) -> Float[Array, "steps 2*B D"]:
        """The DiT's leading row at each time: for `hidden`, and then for `negative` or zeros."""
        if negative is None:
            negative = jnp.zeros_like(hidden)
        branches = jnp.concatenate([hidden, negative])
        return self.embed_time(times)[:, None] + self.condition(branches)

    def velocity(
        self,
        patch: Float[Array, "B patch L"],
        lead: Float[Array, "2*B D"],
        history: Float[Array, "B H L"],
    ) -> Float[Array, "2 B patch L"]:
        """The velocity of a noisy patch in both branches of guidance, from one step of `leads`."""
        latents = jnp.tile(jnp.concatenate([history, patch], axis=1), (2, 1, 1))
        return self.dit(lead, latents, slice(-self.flow.patch, None)).reshape(2, *patch.shape)

    def __call__(self, rows: FlowRows) -> tuple[Float[Array, "B 2"], Float[Array, "2 B patch L"]]:
        """The stop logits after the last row, and the velocity of a zero patch with no history."""
        hidden = self.backbone(self.embed(rows))[0][:, -1]
        history = jnp.zeros((len(hidden), self.flow.history, self.flow.latent_width))
        patch = jnp.zeros((len(hidden), self.flow.patch, self.flow.latent_width))
        lead = self.leads(jnp.zeros(1), hidden)[0]
        return self.stop_logits(hidden), self.velocity(patch, lead, history)
