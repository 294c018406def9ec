"""Every reference request, through the public API, against upstream's outputs."""

import conformance
import pytest
from helpers import REFERENCE

slow, ci_only, exhaustive = pytest.mark.slow, pytest.mark.ci_only, pytest.mark.exhaustive
MESH = {"data": 2, "model": 2}

CASES = sorted(f"{case.parent.name}/{case.name}" for case in REFERENCE.glob("*/*/"))
# A plain `pytest` runs one case of each family. CI runs the second cases too, and of Drama's large
# case the requests that its small one lacks.
ONE_DEVICE_MARKS = {
    "audex/dense": ci_only,
    "outetts/qwen3": ci_only,
    "ming/moe": ci_only,
    "drama/original": exhaustive,
    "drama/q4": exhaustive,
}


def assert_all_hold(checks):
    assert [(what, detail) for what, ok, detail in checks if not ok] == []


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        *(pytest.param(case, None, marks=ONE_DEVICE_MARKS.get(case, slow)) for case in CASES),
        *(pytest.param(case, MESH, marks=exhaustive, id=f"{case}-mesh") for case in CASES),
    ],
)
def test_case(case, mesh, checkpoint, optimised):
    checks = list(conformance.run_case(REFERENCE / case, checkpoint(case), None, mesh))
    assert len(checks) > 15
    assert_all_hold(checks)


@ci_only
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("audex/hybrid", "guided"),
        ("outetts/qwen3", "plain"),
        ("higgs/tiny", "plain"),
        ("ming/moe", "plain"),
        ("drama/small", "plain"),
    ],
)
def test_one_request_on_a_mesh(case, name, checkpoint):
    checks = list(conformance.run_case(REFERENCE / case, checkpoint(case), [name], MESH))
    assert {f"{name} frames", f"{name} audio"} <= {what for what, _, _ in checks}
    assert_all_hold(checks)


@ci_only
def test_dramas_codec_at_its_released_size_and_several_speakers(checkpoint, optimised):
    case, names = "drama/original", ["speakers", "decode", "encode"]
    checks = list(conformance.run_case(REFERENCE / case, checkpoint(case), names, None))
    assert {"speakers frames", "decode audio", "encode frames"} <= {what for what, _, _ in checks}
    assert_all_hold(checks)
