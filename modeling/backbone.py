"""The decoder stack that every family shares: `(inputs, state) -> (hidden, state)`."""

from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    LMConfig,
    MambaConfig,
    MLPConfig,
    RecurrentConfig,
)
from modeling.layers.attention import Attention
from modeling.layers.mlp import MLP
from modeling.layers.moe import MoE
from modeling.layers.norms import RMSNorm
from modeling.layers.recurrent import GatedDelta, Mamba
from modeling.ops.attention import KVCache
from modeling.ops.matmul import matmul_rows
from modeling.ops.recurrences import RecurrentState
from modeling.parallel import run_branch
from modeling.remat import checkpointed, has_only_params
from modeling.weights import Embedding, call, parameter

LayerState = KVCache | RecurrentState | None

# The `length` of a sequence that has overflowed. It exceeds any capacity, so moving the state to a
# larger cache cannot hide that keys and values were lost.
OVERFLOWED = 2**30


class BackboneState(struct.PyTreeNode):
    """All that a stack remembers: each sequence's length, and each layer's state."""

    length: Int[Array, " B"]
    layers: tuple[LayerState, ...]

    @classmethod
    def empty(
        cls, config: BackboneConfig, batch: int, capacity: int, kv_dtype: DTypeLike = jnp.float32
    ) -> Self:
        """Return the state of `batch` sequences before any input, with room for `capacity`."""

        def layer_state(layer: LayerConfig) -> LayerState:
            match layer.mixer:
                case AttentionConfig():
                    return KVCache.empty(layer.mixer, batch, capacity, kv_dtype)
                case RecurrentConfig():
                    return RecurrentState.empty(layer.mixer, batch)
            return None

        return cls(jnp.zeros(batch, jnp.int32), tuple(map(layer_state, config.layers)))

    @property
    def capacity(self) -> int | None:
        """How many positions the KV caches have room for. None if there is no KV cache."""
        caches = [layer for layer in self.layers if isinstance(layer, KVCache)]
        return min((cache.keys.shape[-2] for cache in caches), default=None)

    @property
    def has_overflowed(self) -> Bool[Array, " B"]:
        """Whether each sequence has been given more inputs than its KV caches had room for."""
        return self.length >= OVERFLOWED


class Layer(nn.Module):
    """A mixer, a feed-forward network or both, each a pre-norm residual branch."""

    config: LayerConfig
    norm_eps: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        state: LayerState = None,
        places: Int[Array, "B T"] | None = None,
        positions: Int[Array, "B T"] | None = None,
        n_valid: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B T D"], LayerState]:
        mixer = self.config.mixer
        if isinstance(mixer, AttentionConfig):
            assert not isinstance(state, RecurrentState)
            attention = Attention(mixer, self.norm_eps, name="attention")
            wrapping = self._norm_and_residual("mixer", x)
            y, state = run_branch(attention, x, state, places, positions, **wrapping)
            x = self._finish_branch("mixer", x, y)
        elif mixer:
            assert not isinstance(state, KVCache)
            recurrence: Mamba | GatedDelta
            if isinstance(mixer, MambaConfig):
                recurrence = Mamba(mixer, self.norm_eps, name="mamba")
            else:
                recurrence = GatedDelta(mixer, self.norm_eps, name="delta")
            wrapping = self._norm_and_residual("mixer", x)
            y, state = run_branch(recurrence, x, state, n_valid, **wrapping)
            x = self._finish_branch("mixer", x, y)

        if feed_forward := self.config.feed_forward:
            wrapping = self._norm_and_residual("feed_forward", x)
            if isinstance(feed_forward, MLPConfig):
                y = run_branch(MLP(feed_forward, name="mlp"), x, **wrapping)
            else:
                y = run_branch(MoE(feed_forward, name="moe"), x, n_valid=n_valid, **wrapping)
            x = self._finish_branch("feed_forward", x, y)

        self.sow("intermediates", "residual", x)
        return x, state

    @nn.nowrap
    def _norm_and_residual(self, branch: str, x: Float[Array, "B T D"]) -> dict[str, Any]:
        """Return what a branch fuses: its norm and, unless it is scaled, its residual."""
        norm = RMSNorm(self.norm_eps, name=f"{branch}_norm").weights(x.shape[-1])
        return {"norm": norm, "residual": None if self.config.scaled else x}

    @nn.nowrap
    def _finish_branch(
        self, branch: str, x: Float[Array, "B T D"], y: Float[Array, "B T D"]
    ) -> Float[Array, "B T D"]:
        """Scale `y` and add it to the residual `x`. An unscaled branch has added that itself."""
        if not self.config.scaled:
            return y
        scale = parameter(self, f"{branch}_scale", x.shape[-1:], (None,), nn.initializers.ones)
        return x + y * scale


class Backbone(nn.Module):
    """A stack of layers and a final norm."""

    config: BackboneConfig
    remat: bool = False  # a gradient computes each layer again, rather than keep what it made

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        state: BackboneState | None = None,
        n_valid: Int[Array, " B"] | None = None,
        positions: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T D"], BackboneState]:
        """Read `T` more inputs, of which the first `n_valid` in each row count.

        With no state this is a whole pass from the start. `positions` overrides only the rotary
        angles, which otherwise follow each row's length.

        A sequence that overflows the state's capacity gets NaN, in this pass and in later ones.
        Padding takes no room. Inputs that not even an empty cache could hold raise a `ValueError`.
        """
        batch, length, _ = x.shape
        if state is None:
            state = BackboneState(jnp.zeros(batch, jnp.int32), (None,) * len(self.config.layers))
        capacity = state.capacity
        if n_valid is None:
            if capacity is not None and length > capacity:
                raise ValueError(f"{length} inputs do not fit a cache of {capacity} positions")
            n_valid = jnp.full(batch, length, jnp.int32)
        places = state.length[:, None] + jnp.arange(length)
        if positions is None:
            positions = places

        layer_states = []
        for index, config in enumerate(self.config.layers):
            name = f"layer_{index}"
            inputs = (x, state.layers[index], places, positions, n_valid)
            if self.remat and has_only_params(self):
                layer = Layer(config, self.config.norm_eps, parent=None, name=name)
                params = self.variables["params"][name]
                x, layer_state = checkpointed(partial(call, layer), params, *inputs)
            else:
                x, layer_state = Layer(config, self.config.norm_eps, name=name)(*inputs)
            layer_states.append(layer_state)
        hidden = RMSNorm(self.config.norm_eps, name="norm")(x)

        new_length = state.length + n_valid
        if capacity is not None:
            overflows = (n_valid > 0) & (new_length > capacity)
            hidden = jnp.where(overflows[:, None, None], jnp.nan, hidden)
            new_length = jnp.where(overflows, OVERFLOWED, new_length)
        return hidden, BackboneState(new_length, tuple(layer_states))


class LanguageModel(nn.Module):
    """The backbone between a token embedding and a head."""

    config: LMConfig

    def setup(self) -> None:
        shape = (self.config.vocab_size, self.config.backbone.hidden_size)
        self.embedding = Embedding(*shape)
        self.backbone = Backbone(self.config.backbone)
        if not self.config.tied_head:
            self.head = Embedding(*shape)

    def embed(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows D"]:
        return self.embedding(ids)

    def logits(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        return self._output_embedding().logits(hidden)

    def some_logits(
        self, hidden: Float[Array, "B D"], rows: range, others: Int[Array, "B N"]
    ) -> Float[Array, "B V"]:
        """Return logits that are right only for the tokens in `rows` and in `others`.

        The rest of the head need not be read.
        """
        return matmul_rows(hidden, self._output_embedding().table, rows, others)

    def __call__(
        self,
        ids: Int[Array, "B T"],
        state: BackboneState | None = None,
        n_valid: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B T V"], BackboneState]:
        """Return the logits after each of `ids` and the next state, as `Backbone` describes."""
        hidden, state = self.backbone(self.embed(ids), state, n_valid)
        return self.logits(hidden), state

    @nn.nowrap
    def _output_embedding(self) -> Embedding:
        return self.embedding if self.config.tied_head else self.head
