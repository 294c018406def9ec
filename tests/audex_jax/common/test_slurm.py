"""SLURM's layouts, with a mocked environment and with no connection made."""

import os

import jax
import pytest
from helpers import TEXT, run_command

import audex_jax
import eval
from audex_jax import InputError
from audex_jax.backend.devices import join_slurm_for
from audex_jax.cli import commands
from eval import cer


def cards(count, first=0):
    return {"CUDA_VISIBLE_DEVICES": ",".join(str(first + index) for index in range(count))}


@pytest.fixture
def joins(monkeypatch):
    """The arguments of each call of `jax.distributed.initialize`, which does nothing else."""
    calls = []
    for name in list(os.environ):
        if name.startswith(("SLURM_", "CUDA_VISIBLE", "JAX_LOCAL_DEVICE", "JAX_NUM_CPU")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: calls.append(arguments))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: bool(calls))
    return calls


@pytest.fixture
def srun(joins, monkeypatch):
    """Become one task of an `srun`. A variable in lower case is one of SLURM's."""

    def start(tasks, nodes=1, localid=0, **variables):
        variables |= {"job_id": 7, "ntasks": tasks, "step_num_tasks": tasks, "localid": localid}
        variables |= {"procid": localid, "step_num_nodes": nodes, "step_nodelist": "localhost"}
        for name, value in variables.items():
            monkeypatch.setenv(name if name.isupper() else f"SLURM_{name.upper()}", str(value))

    return start


ONE_NODE = {"tasks": 4, "localid": 3, "gpus_on_node": 8}
# For each layout, a task's environment and the numbers of its GPUs among those that it sees.
LAYOUTS = {
    "one GPU bound to each task": (ONE_NODE | {"gpus_per_task": 1} | cards(1, 3), [0]),
    "two bound to each": (ONE_NODE | {"gpus_per_task": 2} | cards(2, 6), [0, 1]),
    "two of a type": (ONE_NODE | {"tres_per_task": "cpu=8,gres/gpu:h100=2"} | cards(2), [0, 1]),
    "as many bound to each as there are tasks": (
        {"tasks": 2, "localid": 1, "gpus_per_task": "h100:2"} | cards(2),
        [0, 1],
    ),
    "bound by --gpu-bind": (
        {"tasks": 2, "localid": 1, "gpu_bind": "per_task:4"} | cards(4),
        [0, 1, 2, 3],
    ),
    "bound by a script": (ONE_NODE | {"tasks": 2, "localid": 1} | cards(4, 4), [0, 1, 2, 3]),
    "one for each, unbound": (ONE_NODE | {"gpus_per_task": 1, "gpu_bind": "none"} | cards(8), [3]),
    "--gres, a task for each GPU": (ONE_NODE | {"tasks": 8, "localid": 5} | cards(8), [5]),
    "--gres, a task for two GPUs": (ONE_NODE | cards(8), [6, 7]),
    "--gres on two nodes": (ONE_NODE | {"tasks": 8, "nodes": 2} | cards(8), [6, 7]),
    "nodes with unequal tasks": (
        {"tasks": 10, "nodes": 3, "localid": 1, "nodeid": 2, "step_tasks_per_node": "4(x2),2"}
        | cards(4),
        [2, 3],
    ),
    "one task a node": ({"tasks": 2, "nodes": 2} | cards(4), [0, 1, 2, 3]),
    "no list, one task a node": ({"tasks": 2, "nodes": 2, "gpus_on_node": 2}, [0, 1]),
    "no list, a task for two GPUs": (ONE_NODE, [6, 7]),
    "nothing known, one task a node": ({"tasks": 2, "nodes": 2}, []),  # which is all of them
    "nothing known, several": ({"tasks": 4, "localid": 3}, [3]),
    "chosen by the user": (
        {"tasks": 2, "nodes": 2, "JAX_LOCAL_DEVICE_IDS": "1,3"} | cards(4),
        [1, 3],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_task_joins_with_its_own_gpus(layout, srun, joins):
    environment, device_ids = LAYOUTS[layout]
    srun(**environment)
    join_slurm_for({"data": 8})
    audex_jax.join_slurm()
    assert [call["local_device_ids"] for call in joins] == [device_ids]


@pytest.mark.parametrize(
    "environment",
    [
        {"tasks": 1},
        {"tasks": 1, "array_task_id": 3, "array_task_count": 8},
        {"tasks": 8, "pty_port": 4000},
        {"tasks": 8, "AUDEX_JAX_INDEPENDENT_TASKS": 1},
    ],
)
def test_a_task_that_works_alone_does_not_join(environment, srun, joins):
    srun(**environment | cards(1))
    join_slurm_for({"data": 8})
    audex_jax.join_slurm()
    assert not joins


def test_a_batch_script_without_srun_does_not_join(srun, joins, monkeypatch):
    srun(tasks=8)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    audex_jax.join_slurm()
    assert not joins


def test_a_mesh_that_fits_one_task_needs_no_other(srun, joins):
    srun(**ONE_NODE | cards(8))
    join_slurm_for({"model": 2})
    assert not joins
    audex_jax.join_slurm()
    assert len(joins) == 1


def test_more_tasks_than_gpus_are_refused(srun):
    srun(tasks=8, gpus_on_node=4, **cards(4))
    with pytest.raises(InputError, match="8 SLURM tasks share 4 GPUs"):
        audex_jax.join_slurm()


def test_malformed_device_ids_are_named(srun):
    srun(tasks=2, JAX_LOCAL_DEVICE_IDS="0-3")
    with pytest.raises(InputError, match="JAX_LOCAL_DEVICE_IDS should be like"):
        audex_jax.join_slurm()


@pytest.mark.parametrize("name", ["prepare", "finetune", "posttrain", "cer"])
def test_commands_that_write_a_folder_join_without_a_mesh(name, srun, joins, tmp_path, capsys):
    srun(**ONE_NODE | cards(8))
    manifest = tmp_path / "rows.jsonl"
    manifest.write_text('{"text": "Hi.", "frames": [[1]]}')
    flags = {"model": tmp_path, "out": tmp_path / "out"}  # no model, so it stops after joining
    if name == "cer":
        run_command(cer.command, capsys, lang="en-24", judge="self", **flags)
    else:
        run_command(commands, capsys, name, manifest, **flags)
    assert [call["local_device_ids"] for call in joins] == [[6, 7]]


@pytest.mark.slow
def test_tasks_that_have_not_joined_write_nothing(nano, srun, tmp_path):
    srun(tasks=8)
    out = tmp_path / "out"
    for work in (
        lambda: audex_jax.finetune(nano, [(TEXT, [[1], [2]])], out, steps=1),
        lambda: audex_jax.posttrain(nano, [TEXT], out, reward="duration", steps=1),
        lambda: eval.run(nano, [TEXT], out=out, judge=lambda *_: TEXT),
    ):
        with pytest.raises(InputError, match="one of 8 SLURM tasks that have not joined"):
            work()
    assert not out.exists()
