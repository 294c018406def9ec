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

ZERO_POINT = 8
MAX_CODE = 15
WIDEST_BLOCK = 64  # that the GPU kernels take in four bits; a wider group repeats its scale

Codes = Int[np.ndarray, "packed O"]
Scales = Float[np.ndarray, "groups O"]


def read_packing(section: ConfigFile, defaults: ConfigFile) -> Packing:
    """The packing that a section of a `quantization_config` describes."""
    file = ConfigFile(defaults.fields | section.fields, section.origin)
    if file.size("bits") != 4 or not file.flag("sym", True) or file.flag("desc_act"):
        file.refuse("only symmetric GPTQ in 4 bits, without desc_act, is supported")
    return Packing(codes="qweight", scales="scales", kind="I32", block=(1, file.size("group_size")))


def packed_source(source: Source, packing: Packing) -> Source:
    """`source`, with `qweight` and `scales` in place of each `weight`."""
    names = tuple(name.removesuffix("weight") for name in source.names)
    tensors = names if source.is_stacked else names[0]
    return replace(source, tensors=tensors, packing=packing)


def unpacked_form(shape: Shape, group_size: int) -> Quantized:
    """The shapes and types that `unpack` gives for a matrix of `shape`."""
    *rows, columns = shape
    width = math.gcd(group_size, WIDEST_BLOCK)
    codes: Any = jax.ShapeDtypeStruct((*rows, columns // 2), np.uint8)
    grid: Any = jax.ShapeDtypeStruct((*rows, math.ceil(columns / width)), np.float16)
    return Quantized(codes, scales=grid, minimums=grid, block=(1, width), dtype="bfloat16")


def unpack(codes: Codes, scales: Scales, group_size: int) -> Quantized:
    """GPTQ's two tensors as a `Quantized` matrix."""
    # The bytes of a little-endian word already hold its codes in our order.
    pairs: Any = np.ascontiguousarray(codes.T).view(np.uint8)
    width = math.gcd(group_size, WIDEST_BLOCK)
    blocks = math.ceil(2 * pairs.shape[1] / width)
    grid: Any = np.repeat(scales.T, group_size // width, axis=1)[:, :blocks]
    minimums = grid * grid.dtype.type(-ZERO_POINT)
    return Quantized(pairs, scales=grid, minimums=minimums, block=(1, width), dtype="bfloat16")


def pack_into(
    codes: Codes, scales: Scales, group_size: int, rows: Rows, matrix: Float[np.ndarray, "O I"]
) -> None:
    """Write `matrix` over those `rows` of GPTQ's two tensors, rounded to the nearest codes.

    A scale changes only if its group would not fit.
    """
    outputs, inputs = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -inputs % group_size)))
    groups = padded.reshape(outputs, -1, group_size)

    scale_for_largest = groups.max(-1) / (ZERO_POINT - 0.5)
    scale_for_smallest = groups.min(-1) / -(ZERO_POINT + 0.5)
    needed_scales = np.maximum(scale_for_largest, scale_for_smallest)
    scales[:, rows] = np.maximum(scales[:, rows], needed_scales.T)

    divisors = scales[:, rows].T[..., None].astype(np.float32)
    levels = np.round(groups / np.where(divisors > 0, divisors, 1)) + ZERO_POINT
    nibbles = levels.clip(0, MAX_CODE).astype(np.uint8).reshape(outputs, -1)[:, :inputs]
    pairs = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    codes[:, rows] = np.ascontiguousarray(pairs).view(np.int32).T
