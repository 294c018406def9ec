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
from modeling.ops.attention import (
    KVCache,
    attend,
    attend_cacheless,
    attend_fused,
    attend_unmasked,
    causal_mask,
)

CHOICES = ("auto", "xla", "cudnn")
TOLERANCE = 0.05  # bfloat16 stays within a tenth of this, and a wrong layout is far beyond it

log = logging.getLogger(__name__)


def validate_choice(choice: str, dtype: str, mesh: Mesh | None) -> None:
    """Refuse what is known to fail before any weight is read."""
    if choice not in CHOICES:
        raise InputError(f"attention should be one of {', '.join(CHOICES)}, not {choice!r:.40}")
    if choice == "cudnn":
        _decide(choice, _setup_obstacle(dtype, mesh))


def uses_cudnn(choice: str, backbone: BackboneConfig, dtype: str, mesh: Mesh | None) -> bool:
    """Whether cuDNN computes this backbone's attention. It is tried first."""
    if choice == "xla":
        return False
    mixers = {layer.mixer for layer in backbone.layers}
    obstacle = _setup_obstacle(dtype, mesh) or _trial_obstacle(mixers, disagreement)
    return _decide(choice, obstacle)


def library_for_training(choice: str, backbone: BackboneConfig, dtype: str) -> str | None:
    """The fused attention for scoring and training, if it and its gradient pass a trial.

    A mesh is no obstacle, since there each device attends with the heads that it holds.
    """
    if choice == "xla":
        return None
    mixers = {layer.mixer for layer in backbone.layers}
    obstacle = _setup_obstacle(dtype, mesh=None) or _trial_obstacle(mixers, cacheless_disagreement)
    if obstacle:
        log.info("Attention runs on XLA in scoring and training: %s", obstacle)
    return None if obstacle else "cudnn"


def library_for_encoder(config: AttentionConfig, length: int, dtype: str) -> str | None:
    """The fused attention for an encoder that sees `length` positions at once, if any works."""
    trial = partial(unmasked_disagreement, config, length, "cudnn")
    obstacle = _setup_obstacle(dtype, mesh=None) or _run_trial(trial)
    return "cudnn" if _decide("auto", obstacle) else None


def library_for(case: Case) -> str | None:
    """The fused attention that a model on one card would use for this call, if any."""
    if not case.can_be_fused:
        return None
    config = case.call.static["config"]
    obstacle = _setup_obstacle("bfloat16", mesh=None) or _trial_obstacle([config], disagreement)
    return None if obstacle else "cudnn"


def _decide(choice: str, obstacle: str | None) -> bool:
    """Whether to use cuDNN. At an obstacle `auto` falls back to XLA, and `cudnn` is refused."""
    if not obstacle:
        return True
    if choice == "cudnn":
        raise InputError(f"cuDNN attention cannot be used: {obstacle}")
    log.info("Attention runs on XLA: %s", obstacle)
    return False


def _setup_obstacle(dtype: str, mesh: Mesh | None) -> str | None:
    """Why cuDNN cannot be used, as far as that is known without running it."""
    if jax.default_backend() != "gpu":
        return "there is no GPU"
    if dtype == "float32":
        return "it does not take float32"
    if mesh and mesh.size > 1:
        return "the heads are sharded"
    return None


def _trial_obstacle(
    mixers: Iterable[object], measure_disagreement: Callable[[AttentionConfig, str], float]
) -> str | None:
    """Why cuDNN fails on the first of these attention configs that it fails on."""
    for mixer in mixers:
        if not isinstance(mixer, AttentionConfig):
            continue
        if failure := _run_trial(partial(measure_disagreement, mixer, "cudnn")):
            return failure
    return None


def _run_trial(measure_disagreement: Callable[[], float]) -> str | None:
    """Why the trial failed, or None if it passed."""
    try:
        agrees = measure_disagreement() < TOLERANCE
    except Exception as error:  # cuDNN's limits depend on the card and on its version
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return None if agrees else "its result differs from XLA's"


def disagreement(config: AttentionConfig, implementation: str) -> float:
    """How far fused attention is from the plain one, on a decode step and on a chunk."""
    rng = np.random.default_rng(0)
    capacity = 256

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape), jnp.bfloat16)

    @jax.jit
    def gap(queries: jax.Array, cache: KVCache, places: jax.Array) -> jax.Array:
        plain, _ = attend(queries, cache, causal_mask(places, capacity, config.window))
        fused = attend_fused(queries, cache, places, config.window, implementation)
        return jnp.abs(fused - plain).max() / jnp.abs(plain).max()

    cache_shape = (2, config.kv_heads, capacity, config.head_dim)
    cache = KVCache(normal(*cache_shape), normal(*cache_shape))
    gaps = []
    for length in (1, 64):
        queries = normal(2, length, config.heads, config.head_dim)
        places = np.array([[3], [170]]) + np.arange(length)
        gaps.append(gap(queries, cache, places))
    return float(np.max(gaps))


def cacheless_disagreement(config: AttentionConfig, implementation: str) -> float:
    """How far fused attention over whole sequences is from the plain one, with its gradients."""
    rng = np.random.default_rng(0)
    length = 255  # odd, as a batch's is
    window = config.window and min(config.window, 128)  # so that it hides some keys

    def normal(heads: int) -> jax.Array:
        values = rng.standard_normal((1, length, heads, config.head_dim))
        return jnp.asarray(values, jnp.bfloat16).astype(jnp.float32)

    def plain(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        visible = causal_mask(jnp.arange(length)[None], length, window)
        mixed, _ = attend(queries, KVCache.of(keys, values), visible)
        return mixed

    fused = partial(attend_cacheless, window=window, implementation=implementation)

    @jax.jit
    def gaps(operands: list[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        def result_and_gradients(attention: Callable[..., jax.Array]) -> list[jax.Array]:
            mixed, pull_back = jax.vjp(attention, *operands)
            return [mixed, *pull_back(cotangent.reshape(mixed.shape))]

        pairs = zip(result_and_gradients(fused), result_and_gradients(plain), strict=True)
        return [jnp.abs(got - want).max() / jnp.abs(want).max() for got, want in pairs]

    operands = [normal(config.heads), normal(config.kv_heads), normal(config.kv_heads)]
    return float(np.max(gaps(operands, normal(config.heads))))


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
