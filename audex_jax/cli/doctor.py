"""The command that says what this machine offers."""

import os
import platform
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import click
import jax
from flax.traverse_util import unflatten_dict

import audex_jax
from audex_jax.api.opening import open_model, weight_form_for
from audex_jax.backend.attention import library_for
from audex_jax.backend.cases import Case
from audex_jax.backend.catalogue import KERNELS, standard_cases
from audex_jax.backend.compiled import cache_folder
from audex_jax.backend.cpu import use_kernel
from audex_jax.backend.devices import make_mesh
from audex_jax.backend.hardware import PLUGINS, cpu_fallback, device_names, nvidia_card
from audex_jax.backend.memory import spare_bytes
from audex_jax.backend.selection import card_obstacle, cases_to_check, jax_obstacle
from audex_jax.backend.verdicts import verdicts_on
from audex_jax.cli.flags import source_flags, storage_flags
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.provenance import installed
from audex_jax.families.base import Parts
from modeling.sharding import with_shardings


@sectioned_command
@click.argument("model", required=False)
@click.option("--recheck", is_flag=True, help="Check the GPU kernels again, whatever is kept.")
@source_flags
@storage_flags
def doctor(model: str | None, recheck: bool, **flags: Any) -> None:
    """Show versions, devices, memory and each kernel's verdict.

    With a MODEL, the kernels are checked at its shapes, as loading it does. Its weights are not
    downloaded.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for the checks
    devices = jax.local_devices()
    _show_versions()
    _show_devices(devices)
    _show_kernels(devices[0], model, recheck, flags)


def _show_versions() -> None:
    _show("audex-jax", audex_jax.__version__)
    _show("Python", platform.python_version())
    for name, version in installed(("jax", "jaxlib", "flax", *PLUGINS)).items():
        _show(name, version)
    if card := nvidia_card():
        _show("NVIDIA driver", card.driver or "unknown")
    else:
        _show("NVIDIA driver", "none")


def _show_devices(devices: list[Any]) -> None:
    for device in devices:
        memory = f"{spare_bytes(device) / 1e9:.1f} GB of memory to spare"
        _show(f"device {device.platform}:{device.id}", f"{device_names([device])}, {memory}")
    if notice := cpu_fallback():
        _show("warning", notice)
    xla_cache = cache_folder("xla")
    _show("cache", xla_cache.parent if xla_cache else "off")
    if devices[0].platform == "cpu":
        _show("CPU products", use_kernel())


def _show_kernels(device: Any, model: str | None, recheck: bool, flags: dict[str, Any]) -> None:
    obstacle = card_obstacle(device) or jax_obstacle()
    _show("GPU kernels", f"not in use: {obstacle}" if obstacle else "in use where they are faster")
    verdicts: Mapping[str, Any] = dict.fromkeys(KERNELS, "unchecked")
    if not obstacle:
        cases = _cases_of_model(model, flags) if model else _standard_cases()
        verdicts = verdicts_on(device, cases, again=recheck)
    for name in KERNELS:
        if name in verdicts:
            _show(f"  {name}", verdicts[name])


def _standard_cases() -> list[Case]:
    cases = chain.from_iterable(standard_cases(name) for name in KERNELS)
    return [case.with_library(library_for(case)) for case in cases]


def _cases_of_model(source: str, flags: dict[str, Any]) -> list[Case]:
    """The kernels' calls at the shapes that this model would have, were it loaded with `flags`."""
    model = open_model(source, flags["revision"], Parts(flags["codec"]))
    mesh = make_mesh(flags["mesh"]) or model.saved_mesh
    weight_form = weight_form_for(flags["dtype"], flags["quantize"], flags["device_expert_layers"])
    weight_form = replace(weight_form, mesh=mesh)
    is_on_disk = model.family.repository.revision is None or model.conversion
    weights = model.checked_weights() if is_on_disk else None
    params = unflatten_dict(model.lm.forms(weight_form, weights), sep="/")
    if mesh:
        params = with_shardings(params, model.lm.shardings(params, weight_form))
    return cases_to_check(params, model.family.head, mesh)


def _show(name: str, value: Any) -> None:
    click.echo(f"{name:<30}{value}")
