"""Setting up JAX for a model: the mesh, the dtype and the compile cache."""

import hashlib
import logging
import math
import os
import platform
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from audex_jax.errors import InputError
from modeling.sharding import MESH_AXES

MeshLike = Mesh | Mapping[str, int] | None

DTYPES = ("auto", "float32", "bfloat16")
CACHE_VARIABLE = "AUDEX_JAX_CACHE"

log = logging.getLogger(__name__)


def check_precision(dtype: str, quantize: str | None) -> None:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise InputError(f"dtype should be one of {', '.join(DTYPES)}, not {dtype!r}")
    if quantize is not None:
        raise InputError(f"quantize={quantize!r} is not supported; weights are bfloat16 or float32")


def make_mesh(mesh: MeshLike) -> Mesh | None:
    """A mesh with both of our axes, on which the compiler propagates shardings."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh | Mapping):
        raise InputError(f"mesh should be like {{'data': 1, 'model': 2}}, not {mesh!r:.60}")
    sizes = dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    if set(sizes) - set(MESH_AXES) or not all(isinstance(n, int) and n > 0 for n in sizes.values()):
        raise InputError(f"a mesh has the axes data and model, of positive sizes, not {sizes}")
    shape = [sizes.get(axis, 1) for axis in MESH_AXES]
    if isinstance(mesh, Mesh):
        order = [mesh.axis_names.index(axis) for axis in MESH_AXES if axis in sizes]
        return Mesh(mesh.devices.transpose(order).reshape(shape), MESH_AXES)
    if (count := math.prod(shape)) > jax.device_count():
        raise InputError(
            f"the mesh {sizes} needs {count} devices, and JAX has {jax.device_count()}"
        )
    return Mesh(np.reshape(jax.devices()[:count], shape), MESH_AXES)


def free_bytes() -> int:
    """Roughly how much memory one device has to spare."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
    except (AttributeError, ValueError, OSError):
        return 2**31


def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has set up JAX's cache already."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if jax.config.values["jax_compilation_cache_dir"] or chosen == "off":
        return
    try:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(chosen or user_cache / "audex-jax") / f"xla-{_processor_digest()}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # its entries are run as code
    except (OSError, RuntimeError) as error:
        log.warning("Compiled programs will not be kept: %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # JAX decides once whether it has a cache


def _processor_digest() -> str:
    """CPU programs suit one kind of processor, and a cluster's machines may share a home."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(f"{platform.machine()} {features}".encode()).hexdigest()[:8]
