"""Whisper's encoder and decoder, and the listener that feeds the encoder to a language model."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from modeling import mel
from modeling.config import AttentionConfig, MLPConfig
from modeling.layers.attention import Attention, OpenAttention
from modeling.layers.convolution import Conv
from modeling.layers.mlp import MLP
from modeling.layers.norms import LayerNorm, RMSNorm
from modeling.ops.attention import KVCache
from modeling.ops.linear import ACTIVATIONS
from modeling.weights import Embedding, parameter

SAMPLES_PER_POSITION = 2 * mel.HOP


@dataclass(frozen=True)
class StackConfig:
    """The sizes of the encoder's or the decoder's stack of layers."""

    hidden_size: int
    num_layers: int
    heads: int
    mlp_width: int
    positions: int

    @property
    def attention(self) -> AttentionConfig:
        head_dim = self.hidden_size // self.heads
        return AttentionConfig(self.heads, self.heads, head_dim, biased=("query", "value", "out"))

    @property
    def mlp(self) -> MLPConfig:
        return MLPConfig(self.mlp_width, "gelu", gated=False, bias=True)


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder's stack, and the number of mel bands that it reads."""

    stack: StackConfig
    bands: int

    @property
    def clip_samples(self) -> int:
        return self.stack.positions * SAMPLES_PER_POSITION


def _position_table(module: nn.Module, config: StackConfig) -> Float[Array, "positions D"]:
    shape = (config.positions, config.hidden_size)
    return parameter(module, "positions", shape, (None, None), nn.initializers.zeros)


class EncoderLayer(nn.Module):
    """Bidirectional self-attention and an MLP."""

    config: StackConfig
    kv_dtype: str
    fused_attention: str | None

    @nn.compact
    def __call__(self, x: Float[Array, "B S D"]) -> Float[Array, "B S D"]:
        attention = OpenAttention(self.config.attention, self.kv_dtype, name="attention")
        normed = LayerNorm(name="mixer_norm")(x)
        if self.fused_attention:
            x += attention.fused(normed, self.fused_attention)
        else:
            x += attention(normed)
        return x + MLP(self.config.mlp, name="mlp")(LayerNorm(name="feed_forward_norm")(x))


class WhisperEncoder(nn.Module):
    """Encodes a clip of fixed length, and averages each `pooling` positions of the output."""

    config: EncoderConfig
    pooling: int = 1
    kv_dtype: str = "float32"
    fused_attention: str | None = None  # an implementation of `jax.nn.dot_product_attention`

    @nn.compact
    def __call__(self, audio: Float[Array, "B clip_samples"]) -> Float[Array, "B S D"]:
        stack = self.config.stack
        gelu = ACTIVATIONS["gelu"]
        x = mel.log_mel(audio, self.config.bands)
        x = gelu(Conv(stack.hidden_size, 3, name="conv_0")(x))
        x = gelu(Conv(stack.hidden_size, 3, stride=2, name="conv_1")(x))
        x += _position_table(self, stack)
        for index in range(stack.num_layers):
            x = EncoderLayer(stack, self.kv_dtype, self.fused_attention, name=f"layer_{index}")(x)
        pooled = x.reshape(len(x), -1, self.pooling, stack.hidden_size).mean(axis=2)
        return LayerNorm(name="norm")(pooled)


class DecoderLayer(nn.Module):
    """Causal self-attention, cross-attention to the encoder's output, and an MLP."""

    config: StackConfig
    kv_dtype: str

    def setup(self) -> None:
        self.mixer_norm = LayerNorm()
        self.attention = Attention(self.config.attention, norm_eps=1e-5)
        self.cross_norm = LayerNorm()
        self.cross = OpenAttention(self.config.attention, self.kv_dtype)
        self.feed_forward_norm = LayerNorm()
        self.mlp = MLP(self.config.mlp)

    def __call__(
        self,
        x: Float[Array, "B T D"],
        cross_cache: KVCache,
        cache: KVCache | None,
        places: Int[Array, "B T"],
    ) -> tuple[Float[Array, "B T D"], KVCache]:
        y, cache = self.attention(self.mixer_norm(x), cache, places, places)
        x += y
        x += self.cross(self.cross_norm(x), cross_cache)
        return x + self.mlp(self.feed_forward_norm(x)), cache


class WhisperDecoder(nn.Module):
    """Predicts the next token of a transcript from the encoder's output."""

    config: StackConfig
    vocab_size: int
    kv_dtype: str = "float32"

    def setup(self) -> None:
        self.embedding = Embedding(self.vocab_size, self.config.hidden_size)
        self.position_table = _position_table(self, self.config)
        self.layer = [
            DecoderLayer(self.config, self.kv_dtype) for _ in range(self.config.num_layers)
        ]
        self.norm = LayerNorm()

    def remember(self, encoded: Float[Array, "B S D"]) -> list[KVCache]:
        """Each layer's cross-attention keys and values, which all steps share."""
        return [layer.cross.remember(encoded) for layer in self.layer]

    def step(
        self,
        ids: Int[Array, "B T"],
        cross_caches: list[KVCache],
        caches: list[KVCache] | None = None,
        start: Int[Array, ""] | int = 0,
    ) -> tuple[Float[Array, "B V"], list[KVCache]]:
        """Read `ids` from position `start`. Returns the logits after the last of them."""
        places = jnp.broadcast_to(start + jnp.arange(ids.shape[1]), ids.shape)
        x = self.embedding(ids) + self.position_table[places]
        next_caches = []
        for index, layer in enumerate(self.layer):
            x, cache = layer(x, cross_caches[index], caches[index] if caches else None, places)
            next_caches.append(cache)
        return self.embedding.logits(self.norm(x[:, -1])), next_caches

    def __call__(
        self, ids: Int[Array, "B T"], encoded: Float[Array, "B S D"]
    ) -> Float[Array, "B V"]:
        logits, _ = self.step(ids, self.remember(encoded))
        return logits


@dataclass(frozen=True)
class ListenerConfig:
    """The sizes of the encoder and of the MLP that projects its output."""

    encoder: EncoderConfig
    projector: MLPConfig
    out_width: int
    norm_eps: float


class Listener(nn.Module):
    """Turns a clip into input rows for a language model."""

    config: ListenerConfig

    @nn.compact
    def __call__(self, audio: Float[Array, "B clip_samples"]) -> Float[Array, "B rows out"]:
        config = self.config
        x = WhisperEncoder(config.encoder, pooling=2, name="encoder")(audio)
        x = RMSNorm(config.norm_eps, name="norm")(x)
        return MLP(config.projector, config.out_width, name="projector")(x)
