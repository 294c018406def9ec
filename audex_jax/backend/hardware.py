"""Which devices JAX has, and why a GPU is not among them."""

import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from audex_jax.common.provenance import installed

CUDA_13_DRIVER = 580
PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")


class Card(NamedTuple):
    """An NVIDIA GPU, and the version of its driver if that is known."""

    name: str
    driver: str = ""

    @property
    def needs_cuda_12(self) -> bool:
        major = self.driver.partition(".")[0]
        return major.isdecimal() and int(major) < CUDA_13_DRIVER


def nvidia_card() -> Card | None:
    """The first card that the driver knows, whether or not JAX can use it."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        first_line = result.stdout.splitlines()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        has_device_file = any(Path("/dev").glob("nvidia[0-9]*"))
        return Card("an NVIDIA GPU") if has_device_file else None
    return Card(*first_line.split(", ")[:2])


def cpu_fallback() -> str | None:
    """What to tell a user who has an NVIDIA card while JAX runs on the CPU."""
    if jax.default_backend() != "cpu":
        return None
    card = nvidia_card()
    if card is None:
        return None
    return f"This machine has {card.name}, but JAX runs on the CPU: {_explain_fallback(card)}"


def _explain_fallback(card: Card) -> str:
    """Why JAX does not use the card, and what to do about it."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and platforms.startswith("cpu"):
        return f"JAX_PLATFORMS is {platforms}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible or 'empty'}"

    plugins = installed(PLUGINS)
    extra = "cuda12" if card.needs_cuda_12 else "cuda"
    install = f"in a clone, pip install '.[{extra}]'"
    if not plugins:
        return f"its CUDA plugin is not installed; {install}"
    if card.needs_cuda_12 and PLUGINS[0] in plugins:
        return (
            f"CUDA 13 needs driver {CUDA_13_DRIVER}, and this is {card.driver}; "
            f"uninstall {PLUGINS[0]} and jax-cuda13-pjrt, and then, {install}"
        )
    jaxlib = metadata.version("jaxlib")
    if jaxlib not in plugins.values():
        return f"its CUDA plugin is not of jaxlib's version, {jaxlib}; {install}"

    try:
        jax.devices("cuda")
    except RuntimeError as error:
        return " ".join(str(error).split())
    return "JAX's default backend was set to the CPU"


def device_names(devices: Sequence[Any]) -> str:
    """The devices by kind, such as `4 x NVIDIA H100`."""
    kinds = Counter("CPU" if device.platform == "cpu" else device.device_kind for device in devices)
    return ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in kinds.items())


def usable_cores() -> int:
    """How many of the CPU's cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
