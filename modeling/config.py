"""Hashable descriptions of a decoder stack. They hold sizes and switches, never arrays."""

from dataclasses import dataclass, field
from typing import Literal

Activation = Literal["silu", "relu2", "gelu", "gelu_tanh"]
Projection = Literal["query", "key", "value", "out"]


@dataclass(frozen=True)
class RotaryConfig:
    """RoPE, with one angular frequency per pair of channels. Further channels are not rotated."""

    frequencies: tuple[float, ...]
    interleaved: bool = False
    amplitude: float = 1.0
    rounded: bool = False  # to bfloat16, for a network that was trained with such a table

    def __repr__(self) -> str:
        return f"RotaryConfig({len(self.frequencies)} frequencies, interleaved={self.interleaved})"


@dataclass(frozen=True)
class AttentionConfig:
    """Grouped-query attention, with an optional sliding window and output gate."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotaryConfig | None = None
    qk_norm: bool = False
    biased: tuple[Projection, ...] = ()  # the projections that have a bias
    window: int | None = None
    gated: bool = False


@dataclass(frozen=True)
class RecurrentConfig:
    """A recurrent mixer, each of whose heads keeps a `head_dim` by `state_size` state.

    The heads of a group share the vectors that write to the state and read from it.
    """

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int = 4

    @property
    def heads_per_group(self) -> int:
        return self.heads // self.groups

    @property
    def group_width(self) -> int:
        return self.heads_per_group * self.head_dim

    @property
    def group_conv_width(self) -> int:
        """How many of a group's channels pass through the short convolution."""
        return self.group_width + 2 * self.state_size


@dataclass(frozen=True)
class MambaConfig(RecurrentConfig):
    """Mamba-2."""

    conv_bias: bool = True
    bias: bool = False
    chunk: int = 64
    step_limits: tuple[float, float] = (0.0, float("inf"))


@dataclass(frozen=True)
class DeltaConfig(RecurrentConfig):
    """Gated DeltaNet. The groups are its key heads, and the state's size is a key's."""


@dataclass(frozen=True)
class MLPConfig:
    """A feed-forward network of two layers, or of three matrices if it is `gated`."""

    intermediate_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True)
class MoEConfig:
    """A mixture of experts with top-k routing, and optionally a shared expert."""

    experts: int
    chosen: int  # the number of experts for each token: the router's top k
    expert: MLPConfig
    shared: MLPConfig | None = None
    scale: float = 1.0  # of the routing weights
    normalise: bool = True  # make a token's routing weights sum to 1 before they are scaled
    groups: int = 1
    chosen_groups: int = 1
    # Sigmoid scores come with a bias, which affects only the choice of experts.
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    shared_gate: bool = False


@dataclass(frozen=True)
class LayerConfig:
    """One layer: a mixer, a feed-forward network, or both."""

    mixer: AttentionConfig | MambaConfig | DeltaConfig | None = None
    feed_forward: MLPConfig | MoEConfig | None = None
    scaled: bool = False  # each branch has a learnt scale for each channel


@dataclass(frozen=True)
class BackboneConfig:
    """A stack of layers, followed by a norm."""

    hidden_size: int
    # Every jitted call hashes its config, and all the layers would take longer than the dispatch.
    layers: tuple[LayerConfig, ...] = field(hash=False)
    norm_eps: float = 1e-5


@dataclass(frozen=True)
class LMConfig:
    """A backbone with a token embedding and a head."""

    backbone: BackboneConfig
    vocab_size: int
    tied_head: bool = False
