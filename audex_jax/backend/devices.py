"""Choosing a model's devices."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from audex_jax.common.errors import InputError
from audex_jax.common.hosts import check_can_span, join_slurm
from modeling.axes import MESH_AXES

MeshLike = Mesh | Mapping[str, int] | None
SHARE_VARIABLE, NEWER_SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
USUAL_SHARE, LARGE_SHARE = 0.75, 0.92

log = logging.getLogger(__name__)
_our_share: str | None = None


def claim_gpu_share(share: float = LARGE_SHARE) -> None:
    """JAX reads this when it first uses a device. A value that the user has set stays."""
    global _our_share
    if os.environ.get(SHARE_VARIABLE) == _our_share and NEWER_SHARE_VARIABLE not in os.environ:
        os.environ[SHARE_VARIABLE] = _our_share = str(share)


def mesh_sizes(mesh: Mesh | Mapping[str, int]) -> tuple[int, ...]:
    if not isinstance(mesh, Mesh | Mapping):
        raise InputError(f"mesh should be like {{'data': 1, 'model': 2}}, not {mesh!r:.60}")
    sizes = dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    if set(sizes) - set(MESH_AXES) or not all(isinstance(n, int) and n > 0 for n in sizes.values()):
        raise InputError(f"a mesh has the axes data and model, of positive sizes, not {sizes}")
    return tuple(sizes.get(axis, 1) for axis in MESH_AXES)


def join_slurm_for(mesh: MeshLike) -> None:
    if isinstance(mesh, Mapping):
        join_slurm(math.prod(mesh_sizes(mesh)))


def make_mesh(mesh: MeshLike, numbers: Sequence[int] = ()) -> Mesh | None:
    """A mesh of the devices with these `numbers`, of this process's, or else of every host's."""
    if mesh is None:
        return None
    arranged = _arrange_devices(mesh, numbers)
    check_can_span(arranged)
    return arranged


def _arrange_devices(mesh: Mesh | Mapping[str, int], numbers: Sequence[int]) -> Mesh:
    shape = mesh_sizes(mesh)
    join_slurm_for(mesh)
    if isinstance(mesh, Mesh):
        order = [mesh.axis_names.index(axis) for axis in MESH_AXES if axis in mesh.shape]
        return Mesh(mesh.devices.transpose(order).reshape(shape), MESH_AXES)
    devices = [find_device(number, "devices") for number in numbers] or jax.local_devices()
    if (count := math.prod(shape)) > len(devices) and jax.process_count() > 1:
        if count != len(devices := jax.devices()):
            raise InputError(
                f"a mesh across hosts takes all their {len(devices)} devices, not {count}"
            )
    elif count > len(devices):
        hint = f"; on a CPU, set JAX_NUM_CPU_DEVICES={count}" * (jax.default_backend() == "cpu")
        raise InputError(
            f"the mesh {dict(mesh)} needs {count} devices, and there are {len(devices)}{hint}"
        )
    return Mesh(np.reshape(devices[:count], shape), MESH_AXES)


def find_device(device: Any, what: str) -> Any:
    """A `jax.Device`, its number, or a name such as `cpu` or `gpu:1`."""
    if device is None or isinstance(device, jax.Device):
        return device
    kind, _, number = (f":{device}" if str(device).isdecimal() else str(device)).partition(":")
    try:
        if (number or "0").isdecimal() and (kind or number):
            return jax.local_devices(backend=kind or None)[int(number or 0)]
    except (RuntimeError, IndexError):
        pass
    known = ", ".join(f"{own.platform}:{n}" for n, own in enumerate(jax.local_devices()))
    raise InputError(f"{what}: there is no device {device!r:.40}; JAX has {known}")
