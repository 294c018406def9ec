"""In what form each parameter is held, and where."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from audex_jax.checkpoint.loading.host_arrays import as_aligned, concatenate_parts
from audex_jax.common.errors import InputError
from modeling.quantized import Quantized, as_floats, quantize
from modeling.weights import MATRIX, ROUTED_EXPERTS

DTYPES = ("auto", "float32", "bfloat16")
# For each option, the type of the codes and how many columns share a scale.
QUANTIZATIONS = {"int8": ("int8", 64), "int4": ("uint8", 32)}
# Small matrices whose every output counts: a recurrence's rates, a stop head, a solver's ends.
NEVER_QUANTIZED = ("*/delta/step/*", "*/delta/strength/*", "stop_head/*", "dit/in/*", "dit/out/*")
WEIGHTS_AT_A_TIME = 2**23


@dataclass(frozen=True)
class WeightForm:
    """How a network's weights are held once loaded: their type, quantization and devices."""

    dtype: str = "float32"
    quantize: str | None = None
    mesh: Mesh | AbstractMesh | None = None
    device: Any = None  # without a mesh, if it is not JAX's default
    expert_layers: int | None = None  # from this layer on, routed experts stay in host memory
    fsdp: bool = False  # divide the weights over `data` as well

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str) or self.dtype not in DTYPES:
            raise InputError(f"dtype should be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.quantize not in (None, *QUANTIZATIONS):
            raise InputError(f"quantize should be int8, int4 or None, not {self.quantize!r:.40}")

    def is_on_host(self, path: str) -> bool:
        """Whether the parameter stays in host memory."""
        if self.expert_layers is None:
            return False
        match = ROUTED_EXPERTS.fullmatch(path)
        return match is not None and int(match[1]) >= self.expert_layers

    def converted_form(self, path: str, stored: Any) -> Any:
        """The shapes and types that `convert` gives for `stored`, which need hold no values."""
        dtype = self._float_type(path, stored)
        if option := self._quantization(path, stored):
            return _quantized.eval_shape(stored, option, dtype)
        if isinstance(stored, Quantized):
            return stored.replace(dtype=dtype)
        return jax.ShapeDtypeStruct(stored.shape, jnp.dtype(dtype))

    def convert(self, path: str, stored: np.ndarray | Quantized) -> Any:
        """Cast or quantize a stored parameter to the form in which it is held, on the host."""
        dtype = self._float_type(path, stored)
        if option := self._quantization(path, stored):
            return _quantize_in_parts(stored, option, dtype)
        if isinstance(stored, Quantized):
            return jax.tree.map(as_aligned, stored).replace(dtype=dtype)
        return as_aligned(stored, jnp.dtype(dtype))

    def _float_type(self, path: str, stored: Any) -> str:
        """The type that the parameter is computed in. Only matrices may be bfloat16."""
        if not path.endswith(MATRIX):
            return "float32"
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if stored.dtype == "bfloat16" else "float32"

    def _quantization(self, path: str, stored: Any) -> str | None:
        """The option to quantize the parameter with, or None to leave it as it is stored."""
        is_exempt = any(fnmatchcase(path, pattern) for pattern in NEVER_QUANTIZED)
        if not self.quantize or not path.endswith(MATRIX) or is_exempt:
            return None
        # Embeddings and heads of every kind are small, and suffer most from four bits.
        allows_int4 = path.startswith("backbone/") and stored.shape[-1] % 2 == 0
        option = self.quantize if allows_int4 else "int8"
        if isinstance(stored, Quantized) and (stored.is_packed or option == "int8"):
            return None  # it is small enough already
        return option


def quantization_of(forms: Mapping[str, Any]) -> str | None:
    """The value of `quantize` that gave parameters of these forms, if one did."""
    quantized = (form for form in forms.values() if isinstance(form, Quantized))
    found = {(form.codes.dtype.name, form.block) for form in quantized}
    for option in ("int4", "int8"):  # int4 leaves some matrices in int8
        kind, width = QUANTIZATIONS[option]
        if (kind, (1, width)) in found:
            return option
    return None


def _quantize_in_parts(stored: np.ndarray | Quantized, option: str, dtype: str) -> Quantized:
    """Quantize a few rows at a time, so that little is held as float32."""
    length, *row_shape = stored.shape
    step = max(WEIGHTS_AT_A_TIME // math.prod(row_shape), 1)
    parts = (stored[start : start + step] for start in range(0, length, step))
    return concatenate_parts((_quantized(part, option, dtype) for part in parts), length)


@jax.jit(static_argnums=(1, 2))
def _quantized(matrix: Any, option: str, dtype: str) -> Quantized:
    kind, width = QUANTIZATIONS[option]
    return quantize(as_floats(matrix), kind, (1, width), dtype, jnp.bfloat16)
