"""Telling whether a user's function is the one that made a stored value."""

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

OUR_PACKAGES = ("audex_jax", "eval", "modeling", "sampling")


def name_of(function: Callable[..., Any]) -> str:
    names = (getattr(function, attribute, None) for attribute in ("name", "__name__"))
    return next((name for name in names if isinstance(name, str)), type(function).__name__)


def function_digest(function: Callable[..., Any]) -> str | None:
    """Of its code and of every value that it can reach. None if those cannot be pickled."""
    digest = hashlib.sha256()
    if isinstance(revision := getattr(function, "revision", None), str):
        digest.update(f"{name_of(function)} {revision}".encode())
        return digest.hexdigest()[:16]
    with suppress(OSError, TypeError):  # a library's function is pickled by its name alone
        digest.update(inspect.getsource(function).encode())
    with ExitStack() as undo:
        for module in _users_modules():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            cloudpickle.dump(function, SimpleNamespace(write=digest.update))
        except Exception:  # an object's own pickling can raise anything
            return None
    return digest.hexdigest()[:16]


def _users_modules() -> list[ModuleType]:
    """The Python files that are no installed library's, and so may have been edited."""
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    spared = {*OUR_PACKAGES, *cloudpickle.list_registry_pickle_by_value()}
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and (file := str(vars(module).get("__file__"))).endswith(".py")
        and not file.startswith(libraries)
        and name == module.__name__
        and name.partition(".")[0] not in spared
    ]
