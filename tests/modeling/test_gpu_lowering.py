"""Every kernel is lowered for a card. The interpreter lowers nothing, so it cannot show this."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import trials
from helpers import needs_new_jax

from audex_jax.backend.catalogue import KERNELS, standard_cases
from modeling.config import MLPConfig, MoEConfig
from modeling.ops.dispatch import Backend, requiring_kernels, using

pytestmark = [needs_new_jax, pytest.mark.ci_only]

AUDEX_EXPERTS = MoEConfig(128, 6, MLPConfig(1856, "relu2", gated=False))


def lowered(call, shapes, kernels):
    with using(Backend("gpu", frozenset(kernels))), requiring_kernels():
        return jax.jit(call).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_lowered_in_each_of_its_standard_cases(name):
    for case in standard_cases(name):
        call = partial(case.call.operation, **case.call.static)
        assert "mosaic_gpu" in lowered(call, case.call.operands, {name})


@pytest.mark.parametrize(
    ("build", "launches"),
    [
        (partial(trials.experts, "bfloat16", 192, 2688, AUDEX_EXPERTS), 3),
        (partial(trials.experts, "bfloat16", 2048, 2688, AUDEX_EXPERTS), 3),
        (partial(trials.projection, "bfloat16", 192, 2688, (10_304,)), 1),
        (partial(trials.feed_forward, "bfloat16", 128, 2560, MLPConfig(9728)), 2),
        (partial(trials.feed_forward, "bfloat16", 256, 2560, MLPConfig(9728)), 0),
    ],
    ids=["experts in decode", "experts in prefill", "a projection", "a feed-forward", "for cuBLAS"],
)
def test_the_kernels_take_a_full_batch(build, launches, monkeypatch):
    def zeros(_, *shape, scale=1.0, dtype=jnp.float32):
        return jnp.zeros(shape, dtype)

    def operands():
        built.append(build())
        return built[0].operands

    built = []
    monkeypatch.setattr(trials.Operands, "normal", zeros)
    shapes = jax.eval_shape(operands)
    assert lowered(built[0].call, shapes, KERNELS).count("@mosaic_gpu") == launches
