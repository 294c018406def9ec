"""How much of a LoRA survives being merged into a matrix of each published type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tabulate import tabulate

from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.tensors import SafeTensors
from modeling.adapters import Rounding
from modeling.quantized import as_floats, quantize
from scripts.benchmarks.decoding import SMOLLM2

TENSOR = "model.layers.10.mlp.up_proj.weight"
RANK = 16
SIZES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)  # of the change, as a share of the weights' size
# The quantized types have the blocks of Drama's releases.
TYPES: dict[str, Callable[[Any], Any]] = {
    "bfloat16": lambda matrix: matrix.astype("bfloat16"),
    "int8": lambda matrix: quantize(matrix, "int8", (1, 128), "float32", "float16"),
    "FP8": lambda matrix: quantize(matrix, "float8_e4m3fn", (128, 128), "float32", "float32"),
    "int4": lambda matrix: quantize(matrix, "uint8", (1, 64), "float32", "float16"),
}


def compare_types() -> None:
    """Print the surviving share of a random change of each size, to one matrix of SmolLM2."""
    weights = SafeTensors(open_repository(SMOLLM2)).read(TENSOR).astype(np.float32)
    rng = np.random.default_rng(0)
    outputs, inputs = weights.shape
    change = rng.standard_normal((outputs, RANK)) @ rng.standard_normal((RANK, inputs))
    change = (change * weights.std() / change.std()).astype(np.float32)

    rows = []
    for name, round_to_type in TYPES.items():
        published = as_floats(round_to_type(weights))
        row = [name]
        for size in SIZES:
            wanted = published + size * change
            rounding = Rounding.of(published, wanted, round_to_type(wanted))
            row.append(f"{rounding.surviving_share:.0%}")
        rows.append(row)
    headers = ["type", *(f"{100 * size:g}%" for size in SIZES)]
    print(tabulate(rows, headers, "github"), end="\n\n")
