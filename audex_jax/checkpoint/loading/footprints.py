"""How much memory a model takes, from its shapes alone, and whether the device has it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from audex_jax.backend.devices import LARGE_SHARE, SHARE_VARIABLE, USUAL_SHARE
from audex_jax.backend.memory import spare_bytes
from audex_jax.checkpoint.loading.reader import Weights
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network
from audex_jax.common.errors import InputError
from modeling.axes import MESH_AXES

WORKING_SHARE = 0.03  # of the weights' size, for caches and activations


class Footprint(NamedTuple):
    """The bytes that a network's weights take."""

    device: int  # on each device
    host: int  # of each device's experts that stay in host memory


def footprint(
    network: Network, weight_form: WeightForm, weights: Weights | None = None
) -> Footprint:
    """The memory that `network` would take once loaded. No value is read."""
    device_bytes = 0
    host_bytes = 0
    for path, form in network.forms(weight_form, weights).items():
        for array in jax.tree.leaves(form):
            shape = array.shape
            if weight_form.mesh:
                shape = network.sharding(path, shape, weight_form).shard_shape(shape)
            size = math.prod(shape) * array.dtype.itemsize
            if weight_form.is_on_host(path):
                host_bytes += size
            else:
                device_bytes += size
    return Footprint(device=device_bytes, host=host_bytes)


def check_fit(
    name: str, weight_form: WeightForm, size_of: Callable[[WeightForm], Footprint], device: Any
) -> None:
    """Refuse a model that is larger than `device`'s memory, and say what would fit."""
    spare = spare_bytes(device)
    is_cpu = device.platform == "cpu"
    needed = _needed_bytes(size_of(weight_form), weight_form, is_cpu)
    if needed <= spare:
        return

    remedies = []
    if not is_cpu and needed <= spare * LARGE_SHARE / USUAL_SHARE:
        remedies.append(
            f"{SHARE_VARIABLE}={LARGE_SHARE}, if it is lower now, set before JAX starts"
        )
    for description, alternative in _alternatives(weight_form, is_cpu):
        size = _needed_bytes(size_of(alternative), alternative, is_cpu)
        if size <= spare:
            remedies.append(f"{description} ({size / 1e9:.3g} GB)")
    advice = "no form of it fits there"
    if remedies:
        advice = f"it would fit with {' or '.join(remedies)}"
    raise InputError(
        f"{name} needs {needed / 1e9:.3g} GB on {device}, "
        f"which has {spare / 1e9:.3g} GB to spare; {advice}"
    )


def _needed_bytes(size: Footprint, weight_form: WeightForm, is_cpu: bool) -> float:
    """The memory that one device must have, with room to work."""
    weight_bytes = size.device
    if is_cpu:  # its devices and its host all share one memory
        mesh_size = weight_form.mesh.size if weight_form.mesh else 1
        local_devices = min(mesh_size, jax.local_device_count())
        weight_bytes = (size.device + size.host) * local_devices
    return weight_bytes * (1 + WORKING_SHARE)


def _alternatives(weight_form: WeightForm, is_cpu: bool) -> Iterator[tuple[str, WeightForm]]:
    """Forms that may take less memory, each with the option that asks for it."""
    yield "dtype bfloat16", replace(weight_form, dtype="bfloat16")
    for option in ("int8", "int4"):
        yield f"quantize {option}", replace(weight_form, quantize=option)
    if is_cpu:
        return
    for count in (2, 4, 8):
        mesh = AbstractMesh((1, count), MESH_AXES)
        yield f"mesh model={count}", replace(weight_form, mesh=mesh)
    yield "device_expert_layers 0", replace(weight_form, expert_layers=0)
