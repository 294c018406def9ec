"""Calling the CPU's kernel, which `audex_jax.kernel` builds, for the products that it suits."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.quantized import Quantized

TARGET = "audex_few_row_product"
MAX_ROWS, COLUMN_STEP = 64, 32
FLOATS, CODES = ("float32", "bfloat16"), ("int8", "uint8", "float8_e4m3fn")
is_registered = False


def suits(rows: Float[Array, "*tiles R I"], weight: Array | Quantized) -> bool:
    if not (is_registered and 0 < rows.shape[-2] <= MAX_ROWS and rows.shape[-1] % COLUMN_STEP == 0):
        return False
    # The compiler cannot split a foreign call, so it would gather a sharded weight for it.
    for mesh in (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((rows, weight))):
        if mesh.size > 1 and not mesh.are_all_axes_manual:
            return False
    if not isinstance(weight, Quantized):
        return weight.dtype.name in FLOATS
    width = weight.block[1]
    return (
        weight.codes.dtype.name in CODES
        and weight.scales.dtype.name in (*FLOATS, "float16")
        and (weight.minimums is not None) == weight.is_packed
        and width >= COLUMN_STEP
        and width.bit_count() == 1
    )


def multiply(
    rows: Float[Array, "*tiles R I"],
    weight: Float[Array, "*E O I"] | Quantized,
    owners: Int[Array, " tiles"] | None,
    target: str = TARGET,
) -> Float[Array, "*tiles R O"]:
    stack, *grids = jax.tree.leaves(weight)
    block = weight.block if isinstance(weight, Quantized) else (1, 1)
    out = jax.ShapeDtypeStruct((*rows.shape[:-1], weight.shape[-2]), jnp.float32)
    return jax.ffi.ffi_call(target, out, vmap_method="sequential")(
        rows.astype(jnp.float32 if grids else stack.dtype),
        stack,
        *(() if owners is None else (owners.astype(jnp.int32),)),
        *grids,
        block_rows=np.int64(block[0]),
        block_columns=np.int64(block[1]),
    )
