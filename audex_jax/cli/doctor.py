"""The command that says what this machine offers."""

import os
import platform
from typing import Any

import click
import jax

import audex_jax
from audex_jax.backend.catalogue import KERNELS
from audex_jax.backend.compiled import cache_folder
from audex_jax.backend.cpu import use_kernel
from audex_jax.backend.hardware import PLUGINS, cpu_fallback, device_names, installed, nvidia_card
from audex_jax.backend.memory import spare_bytes
from audex_jax.backend.selection import card_obstacle, jax_obstacle
from audex_jax.backend.verdicts import verdicts_on
from audex_jax.cli.sections import sectioned_command


@sectioned_command
@click.option("--recheck", is_flag=True, help="Check the GPU kernels again, whatever is kept.")
def doctor(recheck: bool) -> None:
    """Show versions, devices, memory and each kernel's verdict."""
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
    verdicts = {} if obstacle else verdicts_on(devices[0], list(KERNELS), again=recheck)
    for name in KERNELS:
        _show(f"  {name}", verdicts.get(name, "unchecked"))


def _show(name: str, value: Any) -> None:
    click.echo(f"{name:<30}{value}")
