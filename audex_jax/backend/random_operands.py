"""Random values for a case's operands, each in the range that its role has in a model."""

import zlib
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped

from audex_jax.backend.cases import Case, Operands
from modeling.config import MoEConfig
from modeling.ops.routing import choose_experts
from modeling.ops.top_k import sample_top_k
from modeling.quantized import LARGEST_CODES, Quantized

# Drawing a billion numbers would take a minute, so a pool is repeated. Its length is prime, so no
# two rows or experts start at the same place in it.
POOL_SIZE = 1_048_573
# A near tie may fall either way in a choice of ids. Among so few distinct rows one is unlikely.
DISTINCT_ROWS = 31
MATRIX_NAMES = {"weight", "experts", "routers"}
FILTER_VALUES = {
    "temperature": (0.7, 1.0, 0.0, 2.0),
    "top_k": (80, 5, 0),
    "top_p": (0.8, 1.0, 0.3),
    "min_p": (0.0, 0.0, 0.1),
    "before_top_k": (True, False),
}


class Draw(NamedTuple):
    """Which random operands to draw."""

    seed: int
    # With idle rows, a crowded expert, and empty and full caches. Only usual draws are timed.
    is_extreme: bool = False


class Drawer:
    """Draws operands onto the device. All draws share one set of experts, which may be 2.6 GB."""

    def __init__(self) -> None:
        self._experts: Any = None
        self._expert_shapes: Any = None

    def operands(self, case: Case, draw: Draw) -> Operands:
        """Random values for each of the case's operands. Equal draws give equal values."""
        other_shapes = {name: tree for name, tree in case.shapes.items() if name != "experts"}
        operands = _draw_operands(other_shapes, case, draw)
        expert_shapes = case.shapes.get("experts")
        if expert_shapes != self._expert_shapes:
            self._experts = None  # the card may have no room for two sets
            self._experts = _draw_operands({"experts": expert_shapes}, case, Draw(0))["experts"]
            self._expert_shapes = expert_shapes
        if expert_shapes:
            operands["experts"] = self._experts
        return operands


def _draw_operands(shapes: Operands, case: Case, draw: Draw) -> Operands:
    def draw_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        rng = np.random.default_rng([draw.seed, zlib.crc32(name.encode())])
        if isinstance(leaf, Quantized):
            return jax.device_put(_draw_quantized(leaf, rng))
        values = _draw_values(name.split("/"), leaf, case, draw.is_extreme, rng)
        if case.call.operation in (choose_experts, sample_top_k) and name != "bias":
            values = np.resize(values[:DISTINCT_ROWS], leaf.shape)
        return jax.device_put(values.astype(leaf.dtype, copy=False))

    return jax.tree.map_with_path(
        draw_leaf, shapes, is_leaf=lambda node: isinstance(node, Quantized)
    )


def _draw_values(
    path: list[str], leaf: Any, case: Case, is_extreme: bool, rng: np.random.Generator
) -> Shaped[np.ndarray, "..."]:
    """Values for the array at `path` among the operands, in the range of its role."""
    shape = leaf.shape
    match path:
        case ["top_k_ids"]:
            local_experts = case.shapes["experts"].count
            config = case.call.static["config"]
            return _draw_expert_ids(shape[0], local_experts, config, is_extreme, rng)
        case ["places" | "positions"]:
            capacity = case.shapes["cache"].keys.shape[2]
            return _draw_places(shape[0], capacity, is_extreme, rng)
        case ["n_valid"] if is_extreme:
            return np.arange(shape[0]) % 3 != 1  # every third row is idle
        case ["n_valid"]:
            return np.ones(shape)
        case ["uniform"]:
            return rng.random(shape, np.float32)
        case ["filters", field]:
            return rng.choice(FILTER_VALUES[field], shape)
        case ["logits"] if case.call.operation is sample_top_k:
            # Rounding to bfloat16 makes exact ties.
            return _draw_normal(shape, jnp.bfloat16, rng, scale=2)
        case ["bias"]:  # a router's
            return _draw_normal(shape, leaf.dtype, rng, scale=0.1)
        case [*_, "gain"]:
            return 1 + _draw_normal(shape, leaf.dtype, rng, scale=0.1)
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        raise NotImplementedError(f"no range is known for the operand {'/'.join(path)}")
    is_matrix = any(name in MATRIX_NAMES for name in path)
    scale = shape[-1] ** -0.5 if is_matrix else 1
    return _draw_normal(shape, leaf.dtype, rng, scale)


def _draw_expert_ids(
    tokens: int, local_experts: int, config: MoEConfig, is_extreme: bool, rng: np.random.Generator
) -> Int[np.ndarray, "N K"]:
    """Experts' ids as a shard in the middle of a mesh sees them.

    An id below 0, or from `local_experts` on, belongs to another shard.
    """
    shards = config.experts // local_experts
    first_local = shards // 2 * local_experts
    order = rng.random((tokens, config.experts))
    if is_extreme:
        order[:, first_local] = -1  # every token takes this expert
    ids = order.argsort()[:, : config.chosen] - first_local
    if is_extreme and tokens > 2:
        ids[1::8] = -1  # a finished slot takes none
    elif is_extreme:
        ids[-1, -1] = -1
    return ids


def _draw_places(
    rows: int, capacity: int, is_extreme: bool, rng: np.random.Generator
) -> Int[np.ndarray, "B 1"]:
    """Each row's place in its KV cache."""
    if not is_extreme:
        return rng.integers(capacity // 4, 3 * capacity // 4, (rows, 1))
    edges = [capacity - 1, 0, 63, 64]  # the last two lie on either side of a tile's end
    return np.concatenate([edges, rng.integers(capacity, size=rows)])[:rows, None]


def _draw_quantized(matrix: Quantized, rng: np.random.Generator) -> Quantized:
    """Codes over their whole range, and scales that differ from block to block."""
    largest_code = LARGEST_CODES[matrix.codes.dtype.name]
    pool: np.ndarray
    if matrix.is_packed:
        pool = rng.integers(256, size=POOL_SIZE)
    else:
        pool = rng.uniform(-largest_code, largest_code, POOL_SIZE)
    codes = np.resize(pool.astype(matrix.codes.dtype), matrix.codes.shape)
    # The largest magnitude in each block.
    peaks = np.resize(rng.uniform(1, 3, POOL_SIZE).astype(np.float32), matrix.scales.shape)
    peaks *= matrix.shape[-1] ** -0.5
    if matrix.minimums is None:
        scales = (peaks / largest_code).astype(matrix.scales.dtype)
        return matrix.replace(codes=codes, scales=scales)
    scales = (2 * peaks / largest_code).astype(matrix.scales.dtype)
    minimums = (-peaks).astype(matrix.minimums.dtype)
    return matrix.replace(codes=codes, scales=scales, minimums=minimums)


def _draw_normal(
    shape: tuple[int, ...], dtype: Any, rng: np.random.Generator, scale: float
) -> Float[np.ndarray, "..."]:
    values = np.roll(_normal_pool(), rng.integers(POOL_SIZE))[: np.prod(shape, dtype=int)]
    return np.resize((scale * values).astype(dtype), shape)


@cache
def _normal_pool() -> Float[np.ndarray, " pool"]:
    return np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32)
