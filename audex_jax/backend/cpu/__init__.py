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
from audex_jax.backend.hardware import usable_cores
from modeling.ops import cpu

SOURCES = Path(__file__).parent
KERNEL_VARIABLE = "AUDEX_JAX_KERNEL"
COMPILER_FLAGS = ("-O3", "-std=c++17", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")
MAX_THREADS = 16  # memory is the limit long before this

log = logging.getLogger(__name__)


@cache
def use_kernel() -> str:
    """Switch the kernel on if it can be had. Returns which path the CPU's products take."""
    if os.environ.get(KERNEL_VARIABLE) == "off":
        return f"XLA, since {KERNEL_VARIABLE} is off"
    if platform.machine() != "x86_64":
        return "XLA; the kernel is for x86-64 under Linux or macOS"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            library = build(cache_folder("kernel") or Path(scratch))
            instructions = register(library, cpu.LIBRARY)
    except OSError as error:
        log.info("The CPU kernel is not in use: %s", error)
        return f"XLA, since {error}"
    cpu.is_registered = True
    return f"the native kernel ({instructions}) for up to {cpu.MAX_ROWS} rows, and XLA for more"


def build(folder: Path, processor: str = "native") -> Path:
    """Compile the shared library into `folder`, unless it is there already. Returns its path."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))
    digest = hashlib.sha256(sources + f"{jax.__version__} {COMPILER_FLAGS} {processor}".encode())
    library = folder / f"product-{digest.hexdigest()[:12]}.so"
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise OSError(f"there is no C++ compiler ({compiler[0]})")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other processes may be building too
        built = Path(scratch, library.name)
        options = [
            *COMPILER_FLAGS,
            f"-march={processor}",
            f"-I{jax.ffi.include_dir()}",
            f"-o{built}",
        ]
        command = [*compiler, *options, str(SOURCES / "product.cc")]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise OSError(f"the kernel did not compile: {_first_error(result.stderr)}")
        return built.replace(library)


def _first_error(compiler_output: str) -> str:
    """The message of the first error, without its file and line."""
    _, _, after_error = compiler_output.partition("error")
    return after_error.partition("\n")[0].strip(": ")


def register(path: Path, name: str) -> str:
    """Make the library known to XLA. Returns the instructions that it uses."""
    library = ctypes.CDLL(str(path))
    for call in ("product", "cache_product", "top_k"):
        jax.ffi.register_ffi_target(f"{name}_{call}", jax.ffi.pycapsule(library[call]), "cpu")
    library.Start.restype = ctypes.c_char_p
    threads = min(usable_cores(), MAX_THREADS)
    return library.Start(threads).decode()
