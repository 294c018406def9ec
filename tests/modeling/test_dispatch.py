"""How an operation chooses between its plain definition and a kernel."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
import trials
from helpers import needs_new_jax

from audex_jax.backend.devices import make_mesh
from modeling.config import MLPConfig, MoEConfig
from modeling.layers.moe import run_sharded_experts
from modeling.ops import dispatch
from modeling.ops.dispatch import Backend, recording_calls, requiring_kernels, using
from modeling.ops.linear import project

pytestmark = needs_new_jax


@pytest.mark.parametrize("allowed", [(), ("linear/int8/few_rows",)])
def test_calls_are_recorded_though_they_were_traced_before(allowed):
    trial = trials.projection("int8", 2, 64, (8,))
    program = jax.jit(trial.call)
    with using(Backend("gpu", frozenset(allowed))):
        program.trace(*trial.operands)
        for _ in range(2):
            with recording_calls() as calls:
                assert "mpmd_map" not in str(program.trace(*trial.operands).jaxpr)
            call = pickle.loads(pickle.dumps(calls))[0]
            assert (call.operation, call.variant) == (project, "linear/int8/few_rows")
            assert call.operands[0] == jax.ShapeDtypeStruct((2, 64), "float32")
            assert jax.eval_shape(call.operation, *call.operands)[0].shape == (2, 8)


@pytest.fixture
def broken_kernel(monkeypatch):
    """The linear kernel, with a sort for rows of 192, which Mosaic traces but cannot lower."""
    from modeling.ops.gpu import linear

    def norming(x, norm, width, tiling, scratch):
        if width == 192:
            linear.store(scratch["gain"].at[:width], jax.lax.sort(linear.load(norm.gain)))
        return working(x, norm, width, tiling, scratch)

    working = linear._norming
    monkeypatch.setattr(linear, "_norming", norming)
    monkeypatch.setattr(dispatch, "_warned_variants", set())
    with using(Backend("gpu", frozenset({"linear/bfloat16/few_rows"}))):
        yield


def lowered_for_a_card(trial):
    program = jax.jit(lambda *operands: trial.call(*operands))
    return program.trace(*trial.operands).lower(lowering_platforms=("cuda",)).as_text()


def test_a_kernel_that_cannot_be_lowered_costs_one_warning(broken_kernel, caplog):
    for rows in (2, 3):
        trial = trials.projection("bfloat16", rows, 192, (8,))
        assert "mosaic_gpu" not in lowered_for_a_card(trial)
    assert "mosaic_gpu" in lowered_for_a_card(trials.projection("bfloat16", 2, 320, (8,)))
    (warning,) = caplog.messages
    assert "linear/bfloat16/few_rows cannot be lowered for [(2, 192)" in warning
    got = jax.jit(trial.call)(*trial.operands)
    with using(Backend("gpu")):
        assert np.array_equal(got, jax.jit(trial.call)(*trial.operands))


def test_a_kernel_that_is_required_is_never_replaced(broken_kernel):
    trial = trials.projection("bfloat16", 4, 192, (8,))
    assert "mosaic_gpu" not in lowered_for_a_card(trial)
    with requiring_kernels(), pytest.raises(NotImplementedError, match="sort"):
        lowered_for_a_card(trial)


def test_a_kernel_is_tried_and_kept_on_a_mesh(caplog):
    config, mesh = MoEConfig(4, 2, MLPConfig(64)), make_mesh({"model": 2})
    x, experts, *routing = trials.experts("bfloat16", 1, 64, config).operands
    experts = jax.device_put(experts, jax.NamedSharding(mesh, jax.P("model")))
    with using(Backend("gpu", frozenset({"experts/bfloat16"}))):
        traced = jax.jit(partial(run_sharded_experts, config)).trace(experts, x, *routing)
    assert "mpmd_map" in str(traced.jaxpr) and not caplog.messages
