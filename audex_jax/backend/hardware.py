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
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        return Card(*listed.stdout.splitlines()[0].split(", ")[:2])
    except (OSError, subprocess.SubprocessError, IndexError):
        return Card("an NVIDIA GPU") if any(Path("/dev").glob("nvidia[0-9]*")) else None


def cpu_fallback() -> str | None:
    """What to tell a user who has an NVIDIA card while JAX runs on the CPU."""
    if jax.default_backend() != "cpu" or not (card := nvidia_card()):
        return None
    return f"This machine has {card.name}, but JAX runs on the CPU: {_obstacle(card)}"


def _obstacle(card: Card) -> str:
    platforms, plugins = jax.config.values["jax_platforms"], installed(PLUGINS)
    install = f"in a clone, pip install '.[{'cuda12' if card.needs_cuda_12 else 'cuda'}]'"
    if platforms and platforms.startswith("cpu"):
        return f"JAX_PLATFORMS is {platforms}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible or 'empty'}"
    if not plugins:
        return f"its CUDA plugin is not installed; {install}"
    if card.needs_cuda_12 and PLUGINS[0] in plugins:
        return (
            f"CUDA 13 needs driver {CUDA_13_DRIVER}, and this is {card.driver}; "
            f"uninstall {PLUGINS[0]} and jax-cuda13-pjrt, and then, {install}"
        )
    if (jaxlib := metadata.version("jaxlib")) not in plugins.values():
        return f"its CUDA plugin is not of jaxlib's version, {jaxlib}; {install}"
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        return " ".join(str(error).split())
    return "JAX's default backend was set to the CPU"


def device_names(devices: Sequence[Any]) -> str:
    kinds = Counter("CPU" if own.platform == "cpu" else own.device_kind for own in devices)
    return ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in kinds.items())
