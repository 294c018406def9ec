"""The CPU's kernel for products of few rows. It is compiled on first use, for this processor."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import jax

from audex_jax.backend.compiled import cache_folder
from modeling.ops import cpu

SOURCES = Path(__file__).parent
SWITCH = "AUDEX_JAX_KERNEL"
FLAGS = ("-O3", "-std=c++17", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")
MAX_THREADS = 16  # memory is the limit long before this

log = logging.getLogger(__name__)


@cache
def use_kernel() -> str:
    """Switch the kernel on if it can be had. Returns which path the CPU's products take."""
    if os.environ.get(SWITCH) == "off":
        return f"XLA, since {SWITCH} is off"
    if platform.machine() != "x86_64":
        return "XLA; the kernel is for x86-64 under Linux or macOS"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            instructions = register(build(cache_folder("kernel") or Path(scratch)), cpu.LIBRARY)
    except OSError as error:
        log.info("The CPU kernel is not in use: %s", error)
        return f"XLA, since {error}"
    cpu.is_registered = True
    return f"the native kernel ({instructions}) for up to {cpu.MAX_ROWS} rows, and XLA for more"


def build(folder: Path, processor: str = "native") -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))
    digest = hashlib.sha256(sources + f"{jax.__version__} {FLAGS} {processor}".encode())
    library = folder / f"product-{digest.hexdigest()[:12]}.so"
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise OSError(f"there is no C++ compiler ({compiler[0]})")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other processes may be building too
        built = Path(scratch, library.name)
        options = [*FLAGS, f"-march={processor}", f"-I{jax.ffi.include_dir()}", f"-o{built}"]
        run = subprocess.run(
            [*compiler, *options, SOURCES / "product.cc"], capture_output=True, text=True
        )
        if run.returncode:
            reason = next((line for line in run.stderr.splitlines() if "error" in line), "")
            raise OSError(f"the kernel did not compile: {reason.partition('error')[2].strip(': ')}")
        return built.replace(library)


def register(path: Path, name: str) -> str:
    """Make the library known to XLA. Returns the instructions that it uses."""
    library = ctypes.CDLL(str(path))
    for call in ("product", "cache_product", "top_k"):
        jax.ffi.register_ffi_target(f"{name}_{call}", jax.ffi.pycapsule(library[call]), "cpu")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    library.Start.restype = ctypes.c_char_p
    return library.Start(min(cores or 1, MAX_THREADS)).decode()
