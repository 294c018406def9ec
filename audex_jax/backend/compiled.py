"""Where compiled code is kept between processes."""

import hashlib
import logging
import os
import platform
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

CACHE_VARIABLE = "AUDEX_JAX_CACHE"

log = logging.getLogger(__name__)


def cache_folder(kind: str) -> Path | None:
    """A private folder, since its entries are run as code. None if nothing can be kept."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen == "off":
        return None
    try:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(chosen or user_cache / "audex-jax") / f"{kind}-{_processor_digest()}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        log.warning("Compiled programs will not be kept: %s", error)
        return None
    return folder.resolve()


def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has set up JAX's cache already."""
    if not jax.config.values["jax_compilation_cache_dir"] and (folder := cache_folder("xla")):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache


def _processor_digest() -> str:
    """CPU programs suit one kind of processor, and a cluster's machines may share a home."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(f"{platform.machine()} {features}".encode()).hexdigest()[:8]
