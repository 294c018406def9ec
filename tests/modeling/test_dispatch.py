"""How an operation chooses between its plain definition and a kernel."""

import pickle

import jax
import pytest
from helpers import needs_new_jax

from audex_jax.backend import trials
from modeling.ops.dispatch import Backend, recording_calls, using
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
