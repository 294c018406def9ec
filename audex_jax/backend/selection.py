"""Choosing the kernels that a model runs with."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh

from audex_jax.backend import attention as cudnn
from audex_jax.backend.cases import Case
from audex_jax.backend.catalogue import kernels_for
from audex_jax.backend.cpu import use_kernel
from audex_jax.backend.hardware import cpu_fallback, device_names
from audex_jax.backend.model_cases import cases_for
from audex_jax.backend.placement import kv_dtype_on
from audex_jax.backend.verdicts import KernelVerdict, verdicts_on
from audex_jax.backend.workloads import ModelShapes
from audex_jax.common.errors import InputError
from audex_jax.common.hosts import spans_hosts
from modeling.ops.dispatch import Backend
from modeling.weights import Params, dtype_of
from sampling.step import Head

CHOICES = ("auto", "off", "interpret")
OLDEST_JAX = (0, 11, 2)
HOPPER_CAPABILITY = "9.0"

log = logging.getLogger(__name__)


def check_choices(kernels: str, attention: str, dtype: str, mesh: Mesh | None) -> None:
    """Refuse what is known to fail, and warn of an idle card, before any weight is read."""
    if not isinstance(kernels, str) or kernels not in CHOICES:
        raise InputError(f"kernels should be one of {', '.join(CHOICES)}, not {kernels!r:.40}")
    obstacle = jax_obstacle()
    if kernels == "interpret" and obstacle:
        raise InputError(f"the GPU kernels cannot be interpreted: {obstacle}")
    cudnn.validate_choice(attention, dtype, mesh)
    _warn_of_fallback()


def jax_obstacle() -> str | None:
    """Why the GPU kernels cannot run with this version of JAX, or None if they can."""
    if jax.__version_info__ >= OLDEST_JAX:
        return None
    oldest = ".".join(map(str, OLDEST_JAX))
    return f"they need JAX {oldest} or later, and so Python 3.12, and this is JAX {jax.__version__}"


def card_obstacle(device: Any) -> str | None:
    """Why the GPU kernels cannot run on this device, or None if they can."""
    if getattr(device, "compute_capability", None) == HOPPER_CAPABILITY:
        return None
    return f"they are for Hopper cards such as the H100, and this is {device_names([device])}"


def choose_backend(
    kernels: str, attention: str, params: Params, head: Head, mesh: Mesh | None
) -> Backend:
    """The kernels that this model runs with. Any thread may ask, and `params` may be shapes."""
    backend = _choose_for_decoding(kernels, attention, params, head, mesh)
    library = cudnn.library_for_training(attention, head.backbone, dtype_of(params))
    return replace(backend, cacheless_attention=library)


def _choose_for_decoding(
    kernels: str, attention: str, params: Params, head: Head, mesh: Mesh | None
) -> Backend:
    device = devices_of(mesh)[0]
    backend = _plain_backend(attention, params, head, mesh)
    if kernels == "interpret":
        names = usable_kernels(params, device.platform, attention)
        return replace(backend, kernels=frozenset(names), interpret=True)
    if kernels == "off" or card_obstacle(device):
        return backend
    if obstacle := jax_obstacle():
        _warn_once(f"The GPU kernels are not in use: {obstacle}")
        return backend
    verdicts = verdicts_on(device, _find_cases(backend, attention, params, head, mesh))
    _warn_of_faulty(verdicts)
    faster = [name for name, verdict in verdicts.items() if verdict.outcome == "faster"]
    return replace(backend, kernels=frozenset(faster))


def cases_to_check(params: Params, head: Head, mesh: Mesh | None) -> list[Case]:
    """The cases on which `choose_backend` would decide, with its choices left at `auto`."""
    backend = _plain_backend("auto", params, head, mesh)
    return _find_cases(backend, "auto", params, head, mesh)


def usable_kernels(params: Params, platform: str, attention: str = "auto") -> list[str]:
    """The names of the kernels that a model with these weights could run, if they pass."""
    names = kernels_for(params, kv_dtype_on(platform, dtype_of(params)))
    if attention == "auto":
        return names
    # An `attention` that is asked for by name also takes the decode steps.
    return [name for name in names if not name.startswith("attention/")]


def devices_of(mesh: Mesh | None) -> list[Any]:
    """This process's devices in the mesh or, without a mesh, its first device."""
    return list(mesh.local_devices) if mesh else jax.local_devices()[:1]


def describe(backend: Backend, mesh: Mesh | None) -> str:
    """The devices and the kernels, in a line."""
    devices = devices_of(mesh)
    hardware = device_names(devices)
    if mesh and spans_hosts(mesh):
        hardware += f" on each of {mesh.size // len(devices)} hosts"
    kernels = _describe_kernels(backend, devices[0])
    if backend.fused_attention:
        kernels = f"cuDNN and {kernels}"
    return f"{hardware}, with {kernels}"


def _describe_kernels(backend: Backend, device: Any) -> str:
    if backend.kernels:
        kinds = sorted({name.partition("/")[0] for name in backend.kernels})
        prefix = "interpreted " if backend.interpret else ""
        return f"the {prefix}GPU kernels for {', '.join(kinds)}"
    if backend.platform == "cpu":
        return use_kernel()
    obstacle = card_obstacle(device) or jax_obstacle() or "they are off or were turned down"
    return f"XLA and none of our kernels: {obstacle}"


def kernels_in(backend: Backend) -> str:
    """Every kernel that takes XLA's place, by name."""
    prefix = "interpreted " if backend.interpret else ""
    names = [prefix + name for name in sorted(backend.kernels)]
    if backend.fused_attention:
        names.append(backend.fused_attention)
    if backend.cacheless_attention:
        names.append(f"{backend.cacheless_attention} in scoring")
    if backend.platform == "cpu":
        names.append(use_kernel())
    return ", ".join(names) or "XLA"


def _plain_backend(attention: str, params: Params, head: Head, mesh: Mesh | None) -> Backend:
    """The backend with none of our GPU kernels, and with cuDNN's attention where that works."""
    is_fused = cudnn.uses_cudnn(attention, head.backbone, dtype_of(params), mesh)
    return Backend(devices_of(mesh)[0].platform, fused_attention="cudnn" if is_fused else None)


def _find_cases(
    plain: Backend, attention: str, params: Params, head: Head, mesh: Mesh | None
) -> list[Case]:
    backend = replace(plain, kernels=frozenset(usable_kernels(params, plain.platform, attention)))
    kv_dtype = kv_dtype_on(plain.platform, dtype_of(params))
    return cases_for(ModelShapes.of(head, params, kv_dtype, mesh, backend))


def _warn_of_faulty(verdicts: dict[str, KernelVerdict]) -> None:
    faulty = [name for name in verdicts if verdicts[name].outcome in ("failed", "unchecked")]
    if not faulty:
        return
    first, *others = faulty
    more = f" and {len(others)} more" if others else ""
    _warn_once(
        f"XLA takes the place of the GPU kernel {first} ({verdicts[first]}){more}; "
        "`audex-jax doctor MODEL` lists them"
    )


@cache
def _warn_of_fallback() -> None:
    if notice := cpu_fallback():
        log.warning(notice)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
