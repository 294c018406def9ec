"""The command that says what this machine offers."""

import os
import platform
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import click
import jax
from flax.traverse_util import unflatten_dict

import audex_jax
from audex_jax.api.loading import open_model, storage_for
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
    devices, card, folder = jax.local_devices(), nvidia_card(), cache_folder("xla")
    _show("audex-jax", audex_jax.__version__)
    _show("Python", platform.python_version())
    for name, version in installed(("jax", "jaxlib", "flax", *PLUGINS)).items():
        _show(name, version)
    _show("NVIDIA driver", (card.driver or "unknown") if card else "none")
    for device in devices:
        memory = f"{spare_bytes(device) / 1e9:.1f} GB of memory to spare"
        _show(f"device {device.platform}:{device.id}", f"{device_names([device])}, {memory}")
    if notice := cpu_fallback():
        _show("warning", notice)
    _show("cache", folder.parent if folder else "off")
    if devices[0].platform == "cpu":
        _show("CPU products", use_kernel())

    obstacle = card_obstacle(devices[0]) or jax_obstacle()
    _show("GPU kernels", f"not in use: {obstacle}" if obstacle else "in use where they are faster")
    verdicts: Mapping[str, Any] = dict.fromkeys(KERNELS, "unchecked")
    if not obstacle:
        cases = _cases_of_model(model, flags) if model else _standard_cases()
        verdicts = verdicts_on(devices[0], cases, again=recheck)
    for name in KERNELS:
        if name in verdicts:
            _show(f"  {name}", verdicts[name])


def _standard_cases() -> list[Case]:
    cases = [case for name in KERNELS for case in standard_cases(name)]
    return [case.with_library(library_for(case)) for case in cases]


def _cases_of_model(source: str, flags: dict[str, Any]) -> list[Case]:
    model = open_model(source, flags["revision"], Parts(flags["codec"]))
    mesh = make_mesh(flags["mesh"]) or model.saved_mesh
    storage = storage_for(flags["dtype"], flags["quantize"], flags["device_expert_layers"])
    storage = replace(storage, mesh=mesh)
    is_on_disk = model.family.repository.revision is None or model.conversion
    forms = model.lm.forms(storage, model.checked_weights() if is_on_disk else None)
    params = unflatten_dict(forms, sep="/")
    if mesh:
        params = jax.tree.map(
            lambda form, sharding: jax.ShapeDtypeStruct(form.shape, form.dtype, sharding=sharding),
            params,
            model.lm.shardings(params, storage),
        )
    return cases_to_check(params, model.family.head, mesh)


def _show(name: str, value: Any) -> None:
    click.echo(f"{name:<30}{value}")
