"""A GPU's path for many tokens gives every routing the values and derivatives of a dense sum."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trials
from helpers import relative_error

from audex_jax.backend.devices import make_mesh
from modeling.adapters import Adapted
from modeling.config import MLPConfig, MoEConfig
from modeling.layers.moe import NO_EXPERT, run_sharded_experts
from modeling.ops.dispatch import Backend, using
from modeling.ops.experts import Experts
from modeling.quantized import as_floats

pytestmark = pytest.mark.slow
CONFIG = MoEConfig(8, 2, MLPConfig(64))
TOKENS = 600  # so a tile has 192 rows, and quantized experts take this path too


def routings():
    rng = np.random.default_rng(0)
    shares = 0.5 ** np.arange(8)
    yield rng.integers(0, 8, (TOKENS, 2))
    yield rng.choice(8, (TOKENS, 2), p=shares / shares.sum())
    yield np.full((TOKENS, 2), 7)  # which takes the most tiles
    yield np.full((TOKENS, 2), NO_EXPERT)
    # One expert fills a tile exactly, another two, and a third has one pair more than a tile.
    yield np.repeat([1, 4, 6, NO_EXPERT], [192, 384, 193, 431]).reshape(2, TOKENS).T


def dense(x, experts, weights, ids):
    def floats(matrix):
        return matrix.merged() if isinstance(matrix, Adapted) else as_floats(matrix)

    gate, up = (jnp.einsum("nd,efd->nef", x, floats(stack)) for stack in experts.inner)
    shares = jnp.einsum("nke,nk->ne", ids[..., None] == jnp.arange(8), weights)
    hidden = jax.nn.silu(gate) * up * shares[..., None]
    return jnp.einsum("nef,edf->nd", hidden, floats(experts.down))


def grouped(x, experts, weights, ids):
    with using(Backend("gpu")):
        return run_sharded_experts(CONFIG, experts, x, ids, weights)


def assert_same_derivatives(operands, build_experts, tolerance, place=lambda operands: operands):
    @partial(jax.jit, static_argnums=0)
    def derivatives(run, operands, ids):
        def output(x, trained, weights):
            return run(x, build_experts(trained), weights, ids)

        y, pull_back = jax.vjp(output, *operands)
        _, tangent = jax.jvp(output, operands, operands)
        return jax.tree.leaves((y, tangent, pull_back(operands[0])))

    for ids in routings():
        wanted = derivatives(dense, operands, ids)
        for got, want in zip(derivatives(grouped, place(operands), ids), wanted, strict=True):
            assert relative_error(got, want) < tolerance if want.any() else not got.any()


@pytest.mark.parametrize("sizes", [None, {"data": 2, "model": 2}], ids=["alone", "on a mesh"])
def test_full_training(sizes):
    x, experts, _, weights = trials.experts("float32", TOKENS, 64, CONFIG).operands

    def place(operands):
        return jax.device_put(operands, sizes and jax.NamedSharding(make_mesh(sizes), jax.P()))

    assert_same_derivatives((x, experts, weights), lambda trained: trained, 1e-5, place)


def test_a_lora_on_quantized_experts():
    trial = trials.experts("int8", TOKENS, 64, CONFIG)
    x, experts, _, weights = trial.operands
    draw = trials.Operands()
    factors = draw.normal(8, 4, 64, scale=0.1), draw.normal(8, 64, 4, scale=0.1)

    def with_lora(factors):
        return Experts(experts.inner, Adapted(experts.down, *factors))

    assert_same_derivatives((x, factors, weights), with_lora, trial.tolerance)
