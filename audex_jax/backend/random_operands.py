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
POOL = 1_048_573
# A near tie may fall either way in a choice of ids. Among so few distinct rows one is unlikely.
DISTINCT_ROWS = 31
MATRIX_NAMES = {"weight", "experts", "routers"}
FILTERS = {
    "temperature": (0.7, 1.0, 0.0, 2.0),
    "top_k": (80, 5, 0),
    "top_p": (0.8, 1.0, 0.3),
    "min_p": (0.0, 0.0, 0.1),
    "before_top_k": (True, False),
}


class Draw(NamedTuple):
    seed: int
    # With idle rows, a crowded expert, and empty and full caches. Only usual draws are timed.
    is_extreme: bool = False


class Drawer:
    """Draws operands onto the device. All draws share one set of experts, which may be 2.6 GB."""

    def __init__(self) -> None:
        self._stacks: Any = None
        self._stack_shapes: Any = None

    def operands(self, case: Case, draw: Draw) -> Operands:
        others = {name: tree for name, tree in case.shapes.items() if name != "experts"}
        operands = _drawn(others, case, draw)
        stack_shapes = case.shapes.get("experts")
        if stack_shapes != self._stack_shapes:
            self._stacks = None  # the card may have no room for two sets
            self._stacks = _drawn({"experts": stack_shapes}, case, Draw(0))["experts"]
            self._stack_shapes = stack_shapes
        return operands | {"experts": self._stacks} if stack_shapes else operands


def _drawn(shapes: Operands, case: Case, draw: Draw) -> Operands:
    def draw_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        rng = np.random.default_rng([draw.seed, zlib.crc32(name.encode())])
        if isinstance(leaf, Quantized):
            return jax.device_put(_quantized(leaf, rng))
        values = _values(name.split("/"), leaf, case, draw.is_extreme, rng)
        if case.call.operation in (choose_experts, sample_top_k) and name != "bias":
            values = np.resize(values[:DISTINCT_ROWS], leaf.shape)
        return jax.device_put(values.astype(leaf.dtype, copy=False))

    return jax.tree.map_with_path(draw_leaf, shapes, is_leaf=lambda n: isinstance(n, Quantized))


def _values(
    names: list[str], leaf: Any, case: Case, is_extreme: bool, rng: np.random.Generator
) -> Shaped[np.ndarray, "..."]:
    shape = leaf.shape
    match names:
        case ["top_k_ids"]:
            held = case.shapes["experts"].count
            return _expert_ids(shape[0], held, case.call.static["config"], is_extreme, rng)
        case ["places" | "positions"]:
            return _places(shape[0], case.shapes["cache"].keys.shape[2], is_extreme, rng)
        case ["n_valid"]:
            return np.arange(shape[0]) % 3 != 1 if is_extreme else np.ones(shape)
        case ["uniform"]:
            return rng.random(shape, np.float32)
        case ["filters", field]:
            return rng.choice(FILTERS[field], shape)
        case ["logits"] if case.call.operation is sample_top_k:
            return _normal(shape, jnp.bfloat16, rng, scale=2)  # whose rounding makes exact ties
        case ["bias"]:  # a router's
            return _normal(shape, leaf.dtype, rng, scale=0.1)
        case [*_, "gain"]:
            return 1 + _normal(shape, leaf.dtype, rng, scale=0.1)
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        raise NotImplementedError(f"no range is known for the operand {'/'.join(names)}")
    is_matrix = bool(MATRIX_NAMES.intersection(names))
    return _normal(shape, leaf.dtype, rng, scale=shape[-1] ** -0.5 if is_matrix else 1)


def _expert_ids(
    tokens: int, held: int, config: MoEConfig, is_extreme: bool, rng: np.random.Generator
) -> Int[np.ndarray, "N K"]:
    """Ids as a shard in the middle of a mesh sees them: below 0 or past `held` is another's."""
    first = config.experts // held // 2 * held
    order = rng.random((tokens, config.experts))
    if is_extreme:
        order[:, first] = -1  # every token takes this expert
    ids = order.argsort()[:, : config.chosen] - first
    if is_extreme and tokens > 2:
        ids[1::8] = -1  # a finished slot takes none
    elif is_extreme:
        ids[-1, -1] = -1
    return ids


def _places(
    rows: int, capacity: int, is_extreme: bool, rng: np.random.Generator
) -> Int[np.ndarray, "B 1"]:
    if not is_extreme:
        return rng.integers(capacity // 4, 3 * capacity // 4, (rows, 1))
    edges = [capacity - 1, 0, 63, 64]  # the last two lie on either side of a tile's end
    return np.concatenate([edges, rng.integers(capacity, size=rows)])[:rows, None]


def _quantized(form: Quantized, rng: np.random.Generator) -> Quantized:
    """Codes over their whole range, and scales that differ from block to block."""
    largest = LARGEST_CODES[form.codes.dtype.name]
    pool = rng.integers(256, size=POOL) if form.is_packed else rng.uniform(-largest, largest, POOL)
    codes = np.resize(pool.astype(form.codes.dtype), form.codes.shape)
    reach = np.resize(rng.uniform(1, 3, POOL).astype(np.float32), form.scales.shape)
    reach *= form.shape[-1] ** -0.5
    if form.minimums is None:
        return form.replace(codes=codes, scales=(reach / largest).astype(form.scales.dtype))
    scales = (2 * reach / largest).astype(form.scales.dtype)
    return form.replace(codes=codes, scales=scales, minimums=(-reach).astype(form.minimums.dtype))


def _normal(
    shape: tuple[int, ...], dtype: Any, rng: np.random.Generator, scale: float
) -> Float[np.ndarray, "..."]:
    stretch = np.roll(_pool(), rng.integers(POOL))[: np.prod(shape, dtype=int)]
    return np.resize((scale * stretch).astype(dtype), shape)


@cache
def _pool() -> Float[np.ndarray, " POOL"]:
    return np.random.default_rng(0).standard_normal(POOL, np.float32)
