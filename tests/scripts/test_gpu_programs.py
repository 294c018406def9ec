"""The programs that an H100 would run, compiled with no card."""

import json
import re
import subprocess
import sys

import jax
import pytest
from helpers import ROOT, needs_new_jax

from audex_jax.backend.hardware import PLUGINS, installed
from scripts.compile_gpu import abstract_model
from scripts.gpu import training

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
needs_cuda = pytest.mark.skipif(
    not installed(PLUGINS), reason="needs the extra `cuda`, but no card"
)

# For the flags of `compile_gpu`, each program's launches and bytes written, with JAX 0.11.2.
COUNTS = json.loads((ROOT / "tests" / "gpu_counts.json").read_text())
overcounted = pytest.mark.xfail(strict=True, reason="the count charges turns that a loop skips")


@slow
@needs_new_jax
@needs_cuda
@pytest.mark.skipif(jax.__version__ != COUNTS["jax"], reason="the counts are of another XLA")
@pytest.mark.parametrize("flags", COUNTS["programs"])
def test_launches_and_bytes_written_do_not_grow(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    recorded = COUNTS["programs"][flags]
    command = [sys.executable, "-m", "scripts.compile_gpu", *flags.split(), "--out", tmp_path]
    command += [f"--only={name}" for name in recorded]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    spills = set(re.findall(r"(\d+) bytes spill", run.stdout + run.stderr))
    assert spills == (set() if "--kernels off" in flags else {"0"})
    summary = json.loads((tmp_path / "summary.json").read_text())
    for name, (launches, written) in recorded.items():
        own = summary[name]
        assert 0 < own["launches"] <= launches and own["written_bytes"] <= written, (name, own)
        assert own["floor_bytes"] > 0 and (tmp_path / f"{name}.hlo").exists()


@slow
@needs_new_jax
@needs_cuda
@pytest.mark.parametrize("kernels", ["auto", pytest.param("off", marks=[exhaustive, overcounted])])
def test_four_cards_divide_the_experts_work_and_gather_no_weight(kernels, tmp_path, optimised):
    def decode(mesh):
        model = abstract_model(tmp_path, "audex-30b", kernels=kernels, layers=2, mesh=mesh)
        return model.decode(16).figures()

    one, four = decode(None), decode({"model": 4})
    for name in ("expert_read_bytes", "read_bytes", "arithmetic_ms"):
        assert four[name] <= 0.35 * one[name]
    assert (one["expert_read_bytes"] > 0) == (kernels == "auto")
    assert four["collectives"] <= 2 + 3  # one for each layer, the embedding and the head
    logits = 16 * 4 * 205_312
    assert max(own["largest_bytes"] for own in four["collectives_by_kind"].values()) <= logits


@slow
@exhaustive
@needs_new_jax
@needs_cuda
@pytest.mark.parametrize(("kind", "mesh"), [("lora", None), ("full", {"data": 2, "model": 8})])
def test_training_audex_30b_fits_80_gb(kind, mesh, tmp_path, optimised):
    model = abstract_model(tmp_path, "audex-30b", mesh=mesh)
    assert training.step(model, 1, kind, 1024, True).peak_bytes < 0.92 * 80 * 2**30
