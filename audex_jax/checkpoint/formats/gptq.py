"""Symmetric four-bit GPTQ: `qweight` is `[in / 8, out]`, and a weight is `(code - 8) * scale`."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.names import Packing, Rows, Shape, Source
from modeling.quantized import Quantized

ZERO = 8
WIDEST_BLOCK = 64  # that the GPU kernels take in four bits; a wider group repeats its scale

Codes = Int[np.ndarray, "packed O"]
Scales = Float[np.ndarray, "groups O"]


def read_packing(own: ConfigFile, common: ConfigFile) -> Packing:
    file = ConfigFile({**common.fields, **own.fields}, own.origin)
    if file.size("bits") != 4 or not file.flag("sym", True) or file.flag("desc_act"):
        file.refuse("only symmetric GPTQ in 4 bits, without desc_act, is supported")
    return Packing("qweight", "scales", "I32", (1, file.size("group_size")))


def packed(source: Source, packing: Packing) -> Source:
    """`source`, with `qweight` and `scales` in place of each `weight`."""
    names = tuple(name.removesuffix("weight") for name in source.names)
    tensors = names[0] if isinstance(source.tensors, str) else names
    return replace(source, tensors=tensors, packing=packing)


def form(shape: Shape, group: int) -> Quantized:
    *rows, columns = shape
    width = math.gcd(group, WIDEST_BLOCK)
    codes: Any = jax.ShapeDtypeStruct((*rows, columns // 2), np.uint8)
    grid: Any = jax.ShapeDtypeStruct((*rows, math.ceil(columns / width)), np.float16)
    return Quantized(codes, grid, grid, (1, width), "bfloat16")


def unpack(codes: Codes, scales: Scales, group: int) -> Quantized:
    """The bytes of a little-endian word already hold its codes in our order."""
    pairs: Any = np.ascontiguousarray(codes.T).view(np.uint8)
    width = math.gcd(group, WIDEST_BLOCK)
    blocks = math.ceil(2 * pairs.shape[1] / width)
    grid: Any = np.repeat(scales.T, group // width, axis=1)[:, :blocks]
    return Quantized(pairs, grid, grid * grid.dtype.type(-ZERO), (1, width), "bfloat16")


def pack_into(
    codes: Codes, scales: Scales, group: int, rows: Rows, matrix: Float[np.ndarray, "O I"]
) -> None:
    """Round to the nearest code. A scale changes only if its group no longer fits."""
    groups = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % group))).reshape(len(matrix), -1, group)
    needed = np.maximum(groups.max(-1) / (ZERO - 0.5), groups.min(-1) / -(ZERO + 0.5))
    scales[:, rows] = np.maximum(scales[:, rows], needed.T)
    divisors = scales[:, rows].T[..., None].astype(np.float32)
    steps = np.round(groups / np.where(divisors > 0, divisors, 1)) + ZERO
    values = steps.clip(0, 15).astype(np.uint8).reshape(len(matrix), -1)[:, : matrix.shape[1]]
    codes[:, rows] = np.ascontiguousarray(values[:, 0::2] | values[:, 1::2] << 4).view(np.int32).T
