"""Every reference request, through the public API, against upstream's outputs."""

import conformance
import pytest
from helpers import REFERENCE

slow, exhaustive = pytest.mark.slow, [pytest.mark.slow, pytest.mark.exhaustive]
MESH = {"data": 2, "model": 2}


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("audex/hybrid", None),
        pytest.param("audex/dense", None, marks=slow),
        pytest.param("outetts/llama", None, marks=slow),
        pytest.param("outetts/qwen3", None, marks=slow),
        pytest.param("higgs/tiny", None, marks=slow),
        pytest.param("ming/dense", None, marks=slow),
        pytest.param("ming/moe", None, marks=slow),
        pytest.param("drama/small", None, marks=slow),
        pytest.param("drama/original", None, marks=exhaustive),
        pytest.param("drama/q4", None, marks=slow),
        pytest.param("audex/hybrid", MESH, marks=exhaustive),
    ],
)
def test_case(case, mesh):
    checks = list(conformance.run_case(REFERENCE / case, None, mesh))
    assert len(checks) > 15
    assert [(what, detail) for what, ok, detail in checks if not ok] == []
