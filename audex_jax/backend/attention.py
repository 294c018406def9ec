"""Deciding whether cuDNN computes a model's attention."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from audex_jax.backend.cases import Case
from audex_jax.common.errors import InputError
from modeling.config import AttentionConfig, BackboneConfig
from modeling.ops.attention import KVCache, attend, attend_fused, attend_unmasked, causal_mask

CHOICES = ("auto", "xla", "cudnn")
TOLERANCE = 0.05  # bfloat16 stays within a tenth of this, and a wrong layout is far beyond it

log = logging.getLogger(__name__)


def check_choice(choice: str, dtype: str, mesh: Mesh | None) -> None:
    """Refuse what is known to fail before any weight is read."""
    if choice not in CHOICES:
        raise InputError(f"attention should be one of {', '.join(CHOICES)}, not {choice!r:.40}")
    if choice == "cudnn":
        _accept(choice, _setup_obstacle(dtype, mesh))


def uses_cudnn(choice: str, backbone: BackboneConfig, dtype: str, mesh: Mesh | None) -> bool:
    if choice == "xla":
        return False
    mixers = {layer.mixer for layer in backbone.layers}
    return _accept(choice, _setup_obstacle(dtype, mesh) or _trial_obstacle(mixers))


def library_for_encoder(config: AttentionConfig, length: int, dtype: str) -> str | None:
    """The fused attention for an encoder that sees `length` positions at once, if any works."""
    trial = partial(unmasked_disagreement, config, length, "cudnn")
    return "cudnn" if _accept("auto", _setup_obstacle(dtype, None) or _failure_of(trial)) else None


def library_for(case: Case) -> str | None:
    """The fused attention that a model on one card would use for this call, if any."""
    if not case.can_be_fused:
        return None
    obstacle = _setup_obstacle("bfloat16", None) or _trial_obstacle({case.call.static["config"]})
    return None if obstacle else "cudnn"


def _accept(choice: str, obstacle: str | None) -> bool:
    """`auto` falls back where `cudnn` is refused."""
    if obstacle and choice == "cudnn":
        raise InputError(f"cuDNN attention cannot be used: {obstacle}")
    if obstacle:
        log.info("Attention runs on XLA: %s", obstacle)
    return not obstacle


def _setup_obstacle(dtype: str, mesh: Mesh | None) -> str | None:
    if jax.default_backend() != "gpu":
        return "there is no GPU"
    if dtype == "float32":
        return "it does not take float32"
    if mesh and mesh.size > 1:
        return "the heads are sharded"
    return None


def _trial_obstacle(mixers: Iterable[object]) -> str | None:
    configs = (mixer for mixer in mixers if isinstance(mixer, AttentionConfig))
    failures = (_failure_of(partial(disagreement, config, "cudnn")) for config in configs)
    return next(filter(None, failures), None)


def _failure_of(trial: Callable[[], float]) -> str | None:
    try:
        return None if trial() < TOLERANCE else "its result differs from XLA's"
    except Exception as error:  # its limits depend on the card and on cuDNN's version
        return f"{type(error).__name__}: {error}".partition("\n")[0]


def disagreement(config: AttentionConfig, implementation: str) -> float:
    """How far fused attention is from the plain one, on a decode step and on a chunk."""
    rng, capacity = np.random.default_rng(0), 256

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape), jnp.bfloat16)

    @jax.jit
    def gap(queries: jax.Array, cache: KVCache, places: jax.Array) -> jax.Array:
        plain, _ = attend(queries, cache, causal_mask(places, capacity, config.window))
        fused = attend_fused(queries, cache, places, config.window, implementation)
        return jnp.abs(fused - plain).max() / jnp.abs(plain).max()

    cache = KVCache(*(normal(2, config.kv_heads, capacity, config.head_dim) for _ in range(2)))
    gaps = []
    for length in (1, 64):
        places = np.array([[3], [170]]) + np.arange(length)
        gaps.append(gap(normal(2, length, config.heads, config.head_dim), cache, places))
    return float(np.max(gaps))


def unmasked_disagreement(config: AttentionConfig, length: int, implementation: str) -> float:
    """How far fused attention is from the plain one, when every position sees all the others."""
    shape = (3, 1, length, config.heads, config.head_dim)
    operands = jnp.asarray(np.random.default_rng(0).standard_normal(shape), jnp.bfloat16)

    @jax.jit
    def gap(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        memory = KVCache.of(keys, values)
        plain, _ = attend(queries, memory)
        fused = attend_unmasked(queries, memory, implementation)
        return jnp.abs(fused - plain).max() / jnp.abs(plain).max()

    return float(gap(*operands))
