"""Every reference request, through the public API, against upstream's outputs."""

import conformance
import pytest
from helpers import REFERENCE

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
MESH = {"data": 2, "model": 2}


CASES = sorted(f"{case.parent.name}/{case.name}" for case in REFERENCE.glob("*/*/"))
MARKS = {"outetts/llama": [], "drama/original": exhaustive, "drama/q4": exhaustive}
MESH_MARKS = {"outetts/qwen3": slow}


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        *(pytest.param(case, None, marks=MARKS.get(case, slow)) for case in CASES),
        *(
            pytest.param(c, MESH, marks=MESH_MARKS.get(c, exhaustive), id=f"{c}-mesh")
            for c in CASES
        ),
    ],
)
def test_case(case, mesh, checkpoint, optimised):
    checks = list(conformance.run_case(REFERENCE / case, checkpoint(case), None, mesh))
    assert len(checks) > 15
    assert [(what, detail) for what, ok, detail in checks if not ok] == []
