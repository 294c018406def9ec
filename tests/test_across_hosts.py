"""One model on two processes with two devices each, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys

import host
import jax
import pytest
from helpers import REFERENCE, ROOT

import audex_jax
from audex_jax.common.hosts import JAX_THAT_HANGS_ACROSS_CPUS

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
hangs = jax.__version__ == JAX_THAT_HANGS_ACROSS_CPUS
spanning = pytest.mark.skipif(hangs, reason="this JAX hangs across the CPUs of several hosts")


def on_two_hosts(*arguments, slurm=False):
    """Each one's result, or what it wrote to standard error if it gave none."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def start(index):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}
        if slurm:
            task = {"JOB_ID": 1, "STEP_NODELIST": "localhost", "NTASKS": 2, "STEP_NUM_TASKS": 2}
            task |= {"STEP_NUM_NODES": 2, "PROCID": index, "LOCALID": 0}
            environment |= {f"SLURM_{name}": str(value) for name, value in task.items()}
            environment |= dict.fromkeys(
                ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), address
            )
        command = [sys.executable, host.__file__, "slurm" if slurm else address, index, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(str, command)), env=environment, **pipes)

    processes = [start(0), start(1)]
    try:
        outputs = [process.communicate(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        json.loads(out.split("result:")[1]) if "result:" in out else err for out, err in outputs
    ]


@slow
@pytest.mark.skipif(not hangs, reason="this JAX does not hang")
def test_a_jax_that_would_hang_is_refused(tmp_path):
    for error in on_two_hosts("experiment", tmp_path):
        assert "InputError: a mesh across the CPUs of several hosts hangs in JAX 0.12.1" in error


@spanning
@pytest.mark.parametrize(
    ("case", "calls"),
    [
        pytest.param("outetts/llama", "speak", marks=slow),
        *(
            pytest.param(case, "", marks=exhaustive)
            for case in ("audex/hybrid", "ming/moe", "drama/small")
        ),
    ],
)
def test_conformance_under_slurm(case, calls, checkpoint, tmp_path):
    arguments = ("conform", tmp_path, REFERENCE / case, checkpoint(case), calls)
    for checks in on_two_hosts(*arguments, slurm=True):
        assert isinstance(checks, list), checks
        assert len(checks) > 10 and [what for what, ok in checks if not ok] == []


@spanning
@pytest.mark.parametrize(
    "case",
    [pytest.param("audex/dense", marks=slow), pytest.param("audex/hybrid", marks=exhaustive)],
)
def test_training_survives_a_lost_host_and_equals_one_process(case, model, checkpoint, tmp_path):
    source, run = checkpoint(case) / "model", tmp_path / "run"
    want = audex_jax.finetune(model(case), host.ROWS, tmp_path / "alone", **host.TRAINING).losses
    _, survivor = on_two_hosts("train", run, source, 3)
    assert "another host has stopped" in survivor or "another task died" in survivor, survivor
    assert (run / "checkpoints" / "2").is_dir()

    moved = shutil.copytree(run, tmp_path / "moved")
    on_one_device = audex_jax.finetune(model(case), host.ROWS, moved, **host.TRAINING).losses
    for losses in (*on_two_hosts("train", run, source), on_one_device):
        assert isinstance(losses, dict), losses
        assert list(losses.values()) == pytest.approx(list(want.values()), abs=1e-4)
    audex_jax.load(source, adapter=run)


@spanning
@slow
def test_two_hosts_prepare_one_corpus_and_report_each_others_bad_rows(tmp_path):
    for index, outcome in enumerate(on_two_hosts("prepare", tmp_path / "corpus")):
        assert isinstance(outcome, list), outcome
        error, size, shards = outcome
        assert ("row 2: " in error, size, shards) == (True, 6, [index, index + 2])


@spanning
@pytest.mark.exhaustive
def test_scores_evaluations_and_grpo(tmp_path, monkeypatch):
    monkeypatch.setattr(host.SafeTensorsFile, "read", host.SafeTensorsFile.read)
    want = host.experiment(tmp_path / "alone")
    for got in on_two_hosts("experiment", tmp_path / "shared"):
        assert isinstance(got, dict), got
        assert 2 * got["experts"] == want["experts"] > 0
        assert all(
            got[name] == pytest.approx(want[name], rel=1e-4)
            for name in ("score", "seconds", "rewards")
        )
