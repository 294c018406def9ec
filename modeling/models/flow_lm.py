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
from modeling.weights import Dense, Embedding, call, parameter

TIME_FEATURES, NORM_EPS = 256, 1e-6


@dataclass(frozen=True)
class DiTConfig:
    attention: AttentionConfig
    mlp: MLPConfig
    num_layers: int

    @property
    def hidden_size(self) -> int:
        return self.attention.heads * self.attention.head_dim


@dataclass(frozen=True)
class FlowConfig:
    velocity: DiTConfig
    aggregator: DiTConfig
    latent_width: int
    patch: int
    history: int  # latents that the flow head looks back on
    speaker_width: int


class NotText(IntEnum):
    """What stands in a row's token when the row is something else."""

    PATCH = -1
    SPEAKER = -2
    BLANK = -3


class FlowRows(NamedTuple):
    token: Int[Array | np.ndarray, "*rows"]
    patch: Float[Array | np.ndarray, "*rows patch L"]
    speaker: Float[Array | np.ndarray, "*rows S"]
    stop_probability: Float[Array | np.ndarray, "*rows"]  # of a row that was sampled


class DiT(nn.Module):
    """A bidirectional stack over one leading row and some latents."""

    config: DiTConfig
    out_width: int

    @nn.compact
    def __call__(
        self, lead: Float[Array, "B D"], latents: Float[Array, "B T L"], wanted: slice
    ) -> Float[Array, "B wanted out"]:
        params = self.variables.get("params")
        if mesh_of(params) and not self.is_mutable_collection("intermediates"):
            run = partial(call, self.clone(parent=None, name=None))
            lead = jnp.broadcast_to(lead, (len(latents), lead.shape[1]))
            return by_slot(lambda *own: run(*own, wanted), lead, latents, whole=[params])
        config, width = self.config, self.config.hidden_size
        x = Dense(width, (None, None), bias=True, name="in")(latents)
        x = jnp.concatenate([jnp.broadcast_to(lead[:, None], x[:, :1].shape), x], axis=1)
        for index in range(config.num_layers):
            first, second = (
                RMSNorm(NORM_EPS, name=f"{name}_norm_{index}").weights(width)
                for name in ("mixer", "feed_forward")
            )
            mixed, out = OpenAttention(config.attention, name=f"attention_{index}").mixed(x, first)
            inner, down = MLP(config.mlp, name=f"mlp_{index}").weights(width)
            x = linear_then_mlp(
                mixed, out, x, inner, down, second, activation=config.mlp.activation
            )
            self.sow("intermediates", "residual", x)
        x = RMSNorm(NORM_EPS, name="norm")(x[:, wanted])
        return Dense(self.out_width, (None, None), bias=True, name="out")(x)


class FlowLM(nn.Module):
    config: LMConfig
    flow: FlowConfig

    def setup(self) -> None:
        flow, width, axes = self.flow, self.config.backbone.hidden_size, (None, None)
        self.embedding = Embedding(self.config.vocab_size, width)
        self.backbone = Backbone(self.config.backbone)
        self.speaker = Dense(width, axes, bias=True)
        self.stop_head = Dense(2, axes, bias=True)
        self.aggregator = DiT(flow.aggregator, width)
        shape = (1, flow.aggregator.hidden_size)
        self.summary_row = parameter(self, "summary", shape, axes, nn.initializers.zeros)
        self.dit = DiT(flow.velocity, flow.latent_width)
        self.time = MLP(
            MLPConfig(flow.velocity.hidden_size, gated=False, bias=True), flow.velocity.hidden_size
        )
        self.condition = Dense(flow.velocity.hidden_size, axes, bias=True)

    def aggregate(self, patch: Float[Array, "*rows patch L"]) -> Float[Array, "*rows D"]:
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
        lead = self.embed_time(time) + self.condition(hidden)
        latents = jnp.concatenate([history, patch], axis=1)
        return self.dit(lead, latents, slice(-self.flow.patch, None))

    def leads(
        self,
        times: Float[Array, " steps"],
        hidden: Float[Array, "B D"],
        negative: Float[Array, "B D"] | None = None,
    ) -> Float[Array, "steps 2*B D"]:
        """The solver's first row at each time: with `hidden`, and with `negative` or zeros."""
        both = jnp.concatenate([hidden, jnp.zeros_like(hidden) if negative is None else negative])
        return self.embed_time(times)[:, None] + self.condition(both)

    def velocity(
        self,
        patch: Float[Array, "B patch L"],
        lead: Float[Array, "2*B D"],
        history: Float[Array, "B H L"],
    ) -> Float[Array, "2 B patch L"]:
        latents = jnp.tile(jnp.concatenate([history, patch], axis=1), (2, 1, 1))
        return self.dit(lead, latents, slice(-self.flow.patch, None)).reshape(2, *patch.shape)

    def __call__(self, rows: FlowRows) -> tuple[Float[Array, "B 2"], Float[Array, "2 B patch L"]]:
        """The stop logits after the last row, and the velocity of a zero patch with no history."""
        hidden = self.backbone(self.embed(rows))[0][:, -1]
        history = jnp.zeros((len(hidden), self.flow.history, self.flow.latent_width))
        patch = jnp.zeros((len(hidden), self.flow.patch, self.flow.latent_width))
        lead = self.leads(jnp.zeros(1), hidden)[0]
        return self.stop_logits(hidden), self.velocity(patch, lead, history)
