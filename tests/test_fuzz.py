"""Damaged files give a result or an `AudexError`, soon and in little memory."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_the_readers(rounds, checkpoint):
    cases = ("audex/hybrid", "outetts/qwen3", "higgs/tiny", "ming/moe", "drama/small", "drama/q4")
    command = [sys.executable, ROOT / "tests/tools/fuzz.py", str(rounds), *map(checkpoint, cases)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (run.returncode, run.stdout.splitlines()[-1:]) == (0, ["0 faults"]), (
        run.stdout + run.stderr
    )
