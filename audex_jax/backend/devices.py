"""Choosing a model's devices."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from audex_jax.common.errors import InputError
from audex_jax.common.hosts import check_can_span, join_slurm_if_too_few
from modeling.axes import MESH_AXES

MeshLike = Mesh | Mapping[str, int] | None
# JAX's two names for the share of a GPU's memory that it claims.
SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
NEWER_SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
USUAL_SHARE = 0.75  # JAX's default
LARGE_SHARE = 0.92

_our_share: str | None = None  # what `claim_gpu_share` last set, to tell it from a user's value


def claim_gpu_share(share: float = LARGE_SHARE) -> None:
    """Set the share of a GPU's memory that JAX claims, unless the user has set one.

    JAX reads it when it first uses a device.
    """
    global _our_share
    if NEWER_SHARE_VARIABLE in os.environ or os.environ.get(SHARE_VARIABLE) != _our_share:
        return
    _our_share = str(share)
    os.environ[SHARE_VARIABLE] = _our_share


def mesh_sizes(mesh: Mesh | Mapping[str, int]) -> tuple[int, ...]:
    """The size of each of `MESH_AXES`. An axis that is left out has size 1."""
    if not isinstance(mesh, Mesh | Mapping):
        raise InputError(f"mesh should be like {{'data': 1, 'model': 2}}, not {mesh!r:.60}")
    sizes = dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    unknown_axes = set(sizes) - set(MESH_AXES)
    are_positive = all(isinstance(size, int) and size > 0 for size in sizes.values())
    if unknown_axes or not are_positive:
        raise InputError(f"a mesh has the axes data and model, of positive sizes, not {sizes}")
    return tuple(sizes.get(axis, 1) for axis in MESH_AXES)


def join_slurm_for(mesh: MeshLike) -> None:
    """Join the other hosts of a Slurm job, if a mesh of these sizes needs them."""
    if isinstance(mesh, Mapping):
        join_slurm_if_too_few(math.prod(mesh_sizes(mesh)))


def make_mesh(mesh: MeshLike, numbers: Sequence[int] = ()) -> Mesh | None:
    """A mesh with the axes `MESH_AXES`, from another mesh or from the axes' sizes.

    Sizes take the devices with these `numbers`, or else this process's. If those are too few, they
    take every host's.
    """
    if mesh is None:
        return None
    shape = mesh_sizes(mesh)
    join_slurm_for(mesh)
    if isinstance(mesh, Mesh):
        axis_order = [mesh.axis_names.index(axis) for axis in MESH_AXES if axis in mesh.shape]
        devices = mesh.devices.transpose(axis_order)
    else:
        devices = np.array(_choose_devices(mesh, numbers))
    arranged = Mesh(devices.reshape(shape), MESH_AXES)
    check_can_span(arranged)
    return arranged


def _choose_devices(sizes: Mapping[str, int], numbers: Sequence[int]) -> list[Any]:
    count = math.prod(sizes.values())
    devices = [find_device(number, "devices") for number in numbers] or jax.local_devices()
    if count <= len(devices):
        return devices[:count]
    if jax.process_count() > 1:
        devices = jax.devices()
        if count != len(devices):
            raise InputError(
                f"a mesh across hosts takes all their {len(devices)} devices, not {count}"
            )
        return devices
    message = f"the mesh {dict(sizes)} needs {count} devices, and there are {len(devices)}"
    if jax.default_backend() == "cpu":
        message += f"; on a CPU, set JAX_NUM_CPU_DEVICES={count}"
    raise InputError(message)


def find_device(device: Any, what: str) -> Any:
    """The device for a `jax.Device`, a number, or a name such as `cpu` or `gpu:1`.

    `what` names the argument in an error.
    """
    if device is None or isinstance(device, jax.Device):
        return device
    name = str(device)
    if name.isdecimal():
        name = f":{name}"  # of the default platform
    platform, _, number = name.partition(":")
    is_well_formed = number.isdecimal() if number else bool(platform)
    if is_well_formed:
        with suppress(RuntimeError, IndexError):  # there is no such platform, or no such number
            return jax.local_devices(backend=platform or None)[int(number or 0)]
    known = [f"{local.platform}:{index}" for index, local in enumerate(jax.local_devices())]
    raise InputError(f"{what}: there is no device {device!r:.40}; JAX has {', '.join(known)}")
