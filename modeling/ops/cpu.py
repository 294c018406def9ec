"""Calling the CPU's kernel, which `audex_jax.backend.cpu` builds, where it suits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.ops.dispatch import current_backend, is_whole
from modeling.quantized import Quantized

LIBRARY = "audex"
MAX_ROWS = 96  # enough for the 74 of a step of Ming's solver
COLUMN_STEP, CACHE_STEP = 32, 16
FLOATS = ("float32", "bfloat16")
is_registered = False


def suits(rows: Float[Array, "*tiles R I"], weight: Array | Quantized) -> bool:
    if not _can_take(rows, weight) or rows.shape[-1] % COLUMN_STEP:
        return False
    if not isinstance(weight, Quantized):
        return weight.dtype.name in FLOATS
    # Whole codes meet inputs of 16 bits, so a model that asks for float32 is left to XLA.
    is_whole = weight.codes.dtype.name in ("int8", "uint8") and weight.dtype == "bfloat16"
    return (
        (is_whole or weight.codes.dtype == jnp.float8_e4m3fn)
        and weight.scales.dtype.name in (*FLOATS, "float16")
        and (weight.minimums is not None) == weight.is_packed
        and weight.block[1] >= COLUMN_STEP
        and weight.block[1].bit_count() == 1
    )


def suits_cache(rows: Float[Array, "*tiles R X"], cache: Float[Array, "*tiles S D"]) -> bool:
    is_even = not any(size % CACHE_STEP for size in cache.shape[-2:])
    return _can_take(rows, cache) and cache.dtype == jnp.float32 and is_even


def suits_top_k(logits: Float[Array, " V"]) -> bool:
    return _can_take(logits[None], ()) and logits.dtype == jnp.float32


def top_k_ids(
    logits: Float[Array, " V"], count: int, library: str = LIBRARY
) -> Int[Array, " count"]:
    out = jax.ShapeDtypeStruct((count,), jnp.int32)
    call = jax.ffi.ffi_call(f"{library}_top_k", out, vmap_method="expand_dims")
    return call(jax.lax.stop_gradient(logits))


def matmul(
    rows: Float[Array, "*tiles R I"],
    weight: Float[Array, "*E O I"] | Quantized,
    expert_ids: Int[Array, " tiles"] | None,
    library: str = LIBRARY,
) -> Float[Array, "*tiles R O"]:
    stack, *grids = jax.tree.leaves(weight)
    block = weight.block if isinstance(weight, Quantized) else (1, 1)
    return _call(f"{library}_product", (*rows.shape[:-1], weight.shape[-2]))(
        rows.astype(jnp.float32 if grids else stack.dtype),
        stack,
        *(() if expert_ids is None else (expert_ids.astype(jnp.int32),)),
        *grids,
        block_rows=np.int64(block[0]),
        block_columns=np.int64(block[1]),
    )


def cache_matmul(
    rows: Float[Array, "B KV R X"],
    cache: Float[Array, "B KV S D"],
    filled: Int[Array, " B"],
    mixes: bool,
    library: str = LIBRARY,
) -> Float[Array, "B KV R Y"]:
    batch, heads, count, _ = rows.shape
    shape = (batch * heads, count, cache.shape[3 if mixes else 2])
    out = _call(f"{library}_cache_product", shape)(
        jax.lax.collapse(rows.astype(jnp.float32), 0, 2),
        jax.lax.collapse(cache, 0, 2),
        jnp.repeat(filled.astype(jnp.int32), heads),
        mixes=mixes,
    )
    return out.reshape(batch, heads, count, -1)


def _call(target: str, shape: tuple[int, ...]) -> Any:
    out = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(target, out, vmap_method="sequential")


def _can_take(rows: Array, other: Any) -> bool:
    is_few = rows.size > 0 and rows.shape[-2] <= MAX_ROWS
    return (
        is_registered and current_backend().platform == "cpu" and is_few and is_whole((rows, other))
    )
