"""Where and how a model runs."""

from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh

from modeling.ops.dispatch import Backend, current_backend


@dataclass(frozen=True)
class Placement:
    """A loaded model's devices and kernels, and how its weights lie on those devices."""

    mesh: Mesh | None = None
    codec_device: Any = None
    backend: Backend = field(default_factory=current_backend)
    expert_layers: int | None = None  # from this layer on, routed experts stay in host memory
    fsdp: bool = False
    quantize: str | None = None


def kv_dtype_on(platform: str, dtype: str) -> str:
    """The KV cache's dtype for a model of `dtype`."""
    # A CPU would convert a bfloat16 KV cache to float32 at every step.
    return "float32" if platform == "cpu" else dtype
