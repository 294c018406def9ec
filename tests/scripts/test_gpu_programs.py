"""The programs that an H100 would run, compiled with no card."""

import json
import subprocess
import sys

import jax
import pytest
from helpers import ROOT, needs_new_jax

from audex_jax.backend.hardware import PLUGINS
from audex_jax.common.provenance import installed
from scripts.compile_gpu import abstract_model
from scripts.gpu import h100, sweep, training

ci_only, exhaustive = pytest.mark.ci_only, pytest.mark.exhaustive
needs_cuda = pytest.mark.skipif(
    not installed(PLUGINS), reason="needs the extra `cuda`, but no card"
)

# For the flags of `compile_gpu`, each program's launches and bytes written, with one JAX.
COUNTS = json.loads((ROOT / "tests" / "gpu_counts.json").read_text())
EVERY_STEP = {"linear", "decode_attention"}
EXPERTS = {"router_logits", "choose_experts", "experts"}
STEP_KERNELS = {
    "audex-30b": EVERY_STEP | EXPERTS | {"mamba_state", "mamba_norm"},
    "higgs-4b": EVERY_STEP | {"sample_top_k"},
    "outetts-1b": EVERY_STEP | {"sample_top_k"},
    "ming-16.8b": EVERY_STEP | EXPERTS | {"bidirectional_attention"},
    "drama-3": EVERY_STEP | {"delta_state", "delta_norm", "sample_top_k"},
}


@ci_only
@needs_new_jax
@needs_cuda
@pytest.mark.parametrize("flags", COUNTS["programs"])
def test_a_step_takes_our_kernels_and_its_counts_do_not_grow(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "0")  # only `ptxas` knows of spills
    recorded = COUNTS["programs"][flags]
    command = [sys.executable, "-m", "scripts.compile_gpu", *flags.split(), "--out", tmp_path]
    command += [f"--only={name}" for name in recorded]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    taken = {kernel["name"] for kernel in summary["decode"]["kernels"]}
    assert not taken if "--kernels off" in flags else taken >= STEP_KERNELS[flags.split()[0]]
    for name, (launches, written_bytes) in recorded.items():
        program = summary[name]
        assert program["floor_bytes"] > 0 and (tmp_path / f"{name}.hlo").exists()
        assert all(kernel["spilled_bytes"] == 0 for kernel in program["kernels"])
        if jax.__version__ == COUNTS["jax"]:  # another XLA fuses differently
            assert 0 < program["launches"] <= launches, name
            assert program["written_bytes"] <= written_bytes, name


@ci_only
@needs_new_jax
@pytest.mark.parametrize(
    ("alias", "cfg_scale", "fewest"), [("audex-30b", 1.5, 64), ("higgs-4b", None, 128)]
)
def test_the_default_batch_fills_an_h100(alias, cfg_scale, fewest, tmp_path):
    plan = sweep.SweepPlan.of(abstract_model(tmp_path, alias, cfg_scale))
    assert plan.slots >= fewest


@ci_only
@needs_new_jax
@needs_cuda
@pytest.mark.parametrize(
    ("alias", "layers", "least_rate"),
    [
        ("higgs-4b", 1, 0),
        pytest.param("higgs-4b", None, 350, marks=exhaustive),
        pytest.param("audex-30b", None, 39, marks=exhaustive),
    ],
)
def test_a_whole_sweep_fits_the_card(alias, layers, least_rate, tmp_path, optimised):
    model = abstract_model(tmp_path, alias, 1.5 if alias == "audex-30b" else None, layers=layers)
    plan = sweep.SweepPlan.of(model)
    programs = sweep.programs(model, plan)
    estimate = sweep.estimate(model, plan, programs)
    stages = estimate["ms_a_clip"]
    assert plan.weight_bytes < estimate["peak_bytes"] < h100.CLAIMED_BYTES
    assert list(stages) == ["prefill", "decode", "codec", "judge"] and min(stages.values()) > 0
    assert stages["codec"] + stages["judge"] < 1000 / 60  # they keep up with 60 clips a second
    assert estimate["audio_seconds_a_second"] > least_rate
    assert "1500,1500]" not in programs["judge_encoder"].text  # attention forms no weights


@ci_only
@needs_new_jax
@needs_cuda
def test_a_kernel_that_cannot_be_lowered_is_an_error_here(tmp_path, monkeypatch):
    from modeling.ops.gpu import linear

    monkeypatch.setattr(linear, "activated", lambda sums, _: jax.lax.sort(sums[0]))
    with pytest.raises(NotImplementedError, match="sort"):
        abstract_model(tmp_path, "outetts-1b", layers=1).decode(3)


@ci_only
@needs_new_jax
@needs_cuda
def test_without_the_kernels_four_cards_still_divide_the_experts_work(tmp_path, optimised):
    def decode(mesh):
        model = abstract_model(tmp_path, "audex-30b", kernels="off", layers=2, mesh=mesh)
        return model.decode(4).metrics()

    assert decode({"model": 4})["read_bytes"] <= 0.35 * decode(None)["read_bytes"]


@ci_only
@needs_new_jax
@needs_cuda
def test_four_cards_divide_the_experts_work_and_gather_no_weight(tmp_path, optimised):
    def decode(mesh):
        model = abstract_model(tmp_path, "audex-30b", kernels="auto", layers=2, mesh=mesh)
        return model.decode(16).metrics()

    one, four = decode(None), decode({"model": 4})
    for name in ("expert_read_bytes", "read_bytes", "arithmetic_ms"):
        assert four[name] <= 0.35 * one[name]
    assert one["expert_read_bytes"] > 0
    assert four["collectives"] <= 2 + 3  # one for each layer, the embedding and the head
    logits = 16 * 4 * 205_312
    assert max(kind["largest_bytes"] for kind in four["collectives_by_kind"].values()) <= logits


@ci_only
@needs_new_jax
@needs_cuda
@pytest.mark.parametrize(
    ("alias", "layers", "most_ms"), [("higgs-4b", 4, 32), ("audex-30b", 9, 110)]
)
def test_a_lora_step_stays_near_its_arithmetic(alias, layers, most_ms, tmp_path, optimised):
    model = abstract_model(tmp_path, alias, layers=layers)
    program = training.step(model, 4, "lora", 1024, True)
    if jax.__version__ == COUNTS["jax"]:
        assert program.metrics()["modelled_ms"] <= most_ms
    assert "fmhaSoftmaxBackward" in program.text and "1023,1023]" not in program.text
    # No launch writes as much as Audex's head or one stack of its experts, in any dtype.
    assert max(launch.written for launch in program.launches) < 1e9
    has_experts = alias == "audex-30b"
    assert (program.milliseconds_at(0) < program.milliseconds_at(1)) == has_experts


@exhaustive
@needs_new_jax
@needs_cuda
@pytest.mark.parametrize(
    ("alias", "kind", "mesh"),
    [
        ("audex-30b", "lora", None),
        ("audex-30b", "full", {"data": 2, "model": 8}),
        ("ming-16.8b", "lora", None),
        ("ming-16.8b", "full", {"data": 2, "model": 4}),
    ],
)
def test_training_fits_the_cards_that_the_manual_names(alias, kind, mesh, tmp_path, optimised):
    model = abstract_model(tmp_path, alias, mesh=mesh)
    assert training.step(model, 1, kind, 1024, True).peak_bytes < h100.CLAIMED_BYTES
