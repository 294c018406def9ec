"""What SLURM's environment says of this task: how many run with it, and which GPUs are its."""

import math
import os
import re

from audex_jax.common.errors import InputError

INDEPENDENT_VARIABLE = "AUDEX_JAX_INDEPENDENT_TASKS"


def task_count() -> int:
    """The number of tasks that `srun` started to work together. It is 1 outside an `srun`."""
    is_independent = os.environ.get(INDEPENDENT_VARIABLE, "") not in ("", "0")
    is_interactive = "SLURM_PTY_PORT" in os.environ  # only one task of `srun --pty` has the shell
    if is_independent or is_interactive:
        return 1
    # SLURM_NTASKS would not do, since a batch script has it too, and that runs only once.
    return _number("SLURM_STEP_NUM_TASKS") or 1


def local_device_ids() -> list[int] | None:
    """Which of the GPUs that this task sees are its to use, or None for all of them.

    JAX alone would take the one GPU whose number is the task's on its node. That is right only
    if the node has a task for each GPU, and each task sees them all.
    """
    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        if not re.fullmatch(r" *\d+ *(, *\d+ *)*", chosen):
            raise InputError(f"JAX_LOCAL_DEVICE_IDS should be like 0,1, not {chosen!r:.40}")
        return [int(number) for number in chosen.split(",")]

    visible = _count_visible_gpus()
    tasks = _count_tasks_on_node()
    if tasks == 1 or (visible and _sees_only_its_share(visible, tasks)):
        return list(range(visible)) if visible else None

    share = _gpus_per_task() or (visible // tasks if visible else 1)
    first = share * (_number("SLURM_LOCALID") or 0)
    return list(range(first, first + share))


def _sees_only_its_share(visible: int, tasks: int) -> bool:
    """Whether the `visible` GPUs are bound to this task, and not common to the node's `tasks`."""
    if per_task := _gpus_per_task():
        return visible < per_task * tasks
    binding = os.environ.get("SLURM_GPU_BIND") or os.environ.get("SLURM_TRES_BIND")
    if binding and "none" not in binding:
        return True
    on_node = _number("SLURM_GPUS_ON_NODE") or 0
    if 1 < visible == on_node < tasks:
        raise InputError(f"{tasks} SLURM tasks share {visible} GPUs; start no more tasks than GPUs")
    return visible < max(tasks, on_node)


def _count_visible_gpus() -> int | None:
    """The number of GPUs that this task sees, if the environment tells."""
    # Asking JAX for its devices would start it, after which it cannot join.
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(listed.split(","))
    return _number("SLURM_GPUS_ON_NODE")


def _gpus_per_task() -> int | None:
    """The count that `--gpus-per-task` or `--tres-per-task` gave, which may follow a GPU's type."""
    if match := re.search(r"\d+$", os.environ.get("SLURM_GPUS_PER_TASK", "")):
        return int(match[0])
    resources = os.environ.get("SLURM_TRES_PER_TASK", "")
    match = re.search(r"gpu(?::[^,=:]+)?[=:](\d+)(?:,|$)", resources)
    return int(match[1]) if match else None


def _count_tasks_on_node() -> int:
    """The number of this `srun`'s tasks on this node."""
    counts = []
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 4(x2),3
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        counts += [int(count)] * int(repeats or 1)
    node = _number("SLURM_NODEID") or 0
    if node < len(counts):
        return counts[node]
    return math.ceil(task_count() / (_number("SLURM_STEP_NUM_NODES") or 1))


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
