"""A bfloat16 model's derivatives multiply in bfloat16 and sum in float32. float32 stays exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

from modeling.adapters import Adapted
from modeling.ops.dispatch import Backend, using
from modeling.ops.matmul import look_up, matmul
from sampling import scoring

RNG = np.random.default_rng(0)
X, WEIGHT, COTANGENT = (RNG.standard_normal(shape, "f4") for shape in [(8, 32), (16, 32), (8, 16)])


def rounded(values):
    return np.asarray(values, np.float32).astype(jnp.bfloat16).astype(np.float64)


def gradients_in(dtype):
    def product(x, master):
        return matmul(x, master.astype(dtype))

    def gradients(x, master, cotangent):
        _, pull_back = jax.vjp(product, x, master)
        return pull_back(cotangent)

    # XLA is otherwise free to skip a result's rounding, and some of its versions do.
    options = {"xla_allow_excess_precision": False}
    return jax.jit(gradients, compiler_options=options)(X, WEIGHT, COTANGENT)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_gradient_rounds_its_operands_as_the_tensor_cores_need(platform, optimised):
    with using(Backend(platform)):
        x_gradient, weight_gradient = gradients_in("bfloat16")
    assert relative_error(x_gradient, rounded(rounded(COTANGENT) @ rounded(WEIGHT))) < 1e-6
    assert relative_error(weight_gradient, rounded(rounded(COTANGENT).T @ rounded(X))) < 1e-6


def test_a_float32_gradient_is_exact():
    x_gradient, weight_gradient = gradients_in("float32")
    assert relative_error(x_gradient, COTANGENT.astype("f8") @ WEIGHT) < 1e-6
    assert relative_error(weight_gradient, COTANGENT.T.astype("f8") @ X) < 1e-6


def test_forward_mode_still_works():
    weight = jnp.asarray(WEIGHT, jnp.bfloat16)
    product, tangent = jax.jvp(matmul, (X, weight), (X, weight))
    assert relative_error(tangent, 2 * product) < 2**-8


@pytest.mark.parametrize(
    ("dtype", "rounds_adapters", "is_rounded"),
    [("bfloat16", True, True), ("bfloat16", False, False), ("float32", True, False)],
)
def test_only_scoring_a_bfloat16_model_rounds_its_adapters(dtype, rounds_adapters, is_rounded):
    down, up = WEIGHT[:4], COTANGENT.T[:, :4]
    with using(Backend("gpu", rounds_adapters=rounds_adapters)):
        got = matmul(X, Adapted(jnp.zeros(WEIGHT.shape, dtype), down, up))
    narrow = rounded if is_rounded else np.float64
    assert relative_error(got, narrow(narrow(X) @ narrow(down).T) @ narrow(up).T) < 1e-6


def test_a_frequent_tokens_gradient_is_summed_in_float32():
    table, ids = jnp.ones((4, 2), jnp.bfloat16), np.zeros(1000, int)
    gradient = jax.grad(lambda table: look_up(table, ids).sum())(table)
    assert gradient[0, 0] == 1000  # in bfloat16, adding 1 to 256 changes nothing


def test_the_heads_gradient_is_summed_over_its_spans_in_float32(monkeypatch):
    monkeypatch.setitem(scoring.LOGITS_AT_A_TIME, "cpu", 1)
    hidden, targets = np.ones((1, 1000, 2), "f4"), np.zeros((1, 1000), int)

    def total(head):
        def score(head, hidden, _):
            return matmul(hidden, head)[..., 0]

        return scoring.in_spans(score, head, hidden, targets, vocab_size=1).sum()

    assert jax.grad(total)(jnp.ones((1, 2), jnp.bfloat16))[0, 0] == 1000


def test_a_log_probability_has_the_log_softmaxs_gradient():
    targets, scales = np.arange(8), COTANGENT[:, 0]
    got = jax.grad(lambda logits: scoring.log_probability(logits, targets) @ scales)(X)
    want = jax.grad(lambda logits: jax.nn.log_softmax(logits)[targets, targets] @ scales)(X)
    assert relative_error(got, want) < 1e-5
