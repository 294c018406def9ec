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
    """The folder for cached files of one kind, or None if nothing can be cached."""
    setting = os.environ.get(CACHE_VARIABLE)
    if setting == "off":
        return None
    try:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        root = Path(setting) if setting else user_cache / "audex-jax"
        folder = root / f"{kind}-{_processor_digest()}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # private: its files are run as code
    except (OSError, RuntimeError) as error:
        log.warning("Compiled programs will not be kept: %s", error)
        return None
    return folder.resolve()


def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has set up JAX's cache already."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if folder := cache_folder("xla"):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache


def _processor_digest() -> str:
    """A short name for this kind of processor.

    A CPU program suits only the kind that it was compiled for, and a cluster's machines may share
    a home folder.
    """
    return hashlib.sha256(f"{platform.machine()} {_processor_features()}".encode()).hexdigest()[:8]


def _processor_features() -> str:
    """The line in which Linux lists the processor's instruction sets. Elsewhere it is empty."""
    # Neither psutil nor `platform` lists them, and NumPy makes public only the coarse levels that
    # it dispatches on, which do not tell AVX-512 with BF16 from AVX-512 without.
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return line
    return ""
