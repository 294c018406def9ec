"""A user's own `eval`, `sampling` or `modeling`, which Python finds before ours.

Those are likely names for a researcher's files, and a program's folder comes first on `sys.path`.
Nothing here runs such a file.
"""

import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType

SIBLING_PACKAGES = ("eval", "modeling", "sampling")
INSTALL_FOLDER = Path(__file__).parents[2]  # it holds `audex_jax` and its siblings


class SiblingFinder:
    """An import hook that finds our packages beside `audex_jax`, whatever is on `sys.path`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in SIBLING_PACKAGES:
            return None
        return PathFinder.find_spec(name, [str(INSTALL_FOLDER)])


def guard_imports() -> None:
    """Give our commands our packages, and tell any other program what shadows them."""
    if _is_our_command():
        prefer_our_packages()
    check_not_shadowed("modeling")
    check_not_shadowed("sampling")
    # Many programs have an `eval.py` and no use for ours, so that alone is no error.
    if shadow := find_shadow("eval"):
        if _is_running_our_eval_module(shadow):
            raise ImportError(_explain("eval", shadow))
        _annotate_uncaught_errors(shadow)


def prefer_our_packages() -> None:
    """Make later imports of our packages' names find ours."""
    if SiblingFinder not in sys.meta_path:
        sys.meta_path.insert(0, SiblingFinder)


def check_not_shadowed(package: str) -> None:
    """Raise an `ImportError` if importing `package` would not give ours."""
    if shadow := find_shadow(package):
        raise ImportError(_explain(package, shadow))


def find_shadow(package: str) -> Path | None:
    """The file or folder that importing `package` gives in place of ours, if there is one."""
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:
        spec = find_spec(package)
        origin = spec.origin if spec else None
    if origin is None:
        return None
    file = Path(origin)
    found = file.parent if file.stem == "__init__" else file
    is_ours = found.resolve() == (INSTALL_FOLDER / package).resolve()
    return None if is_ours else found


def _explain(package: str, shadow: Path) -> str:
    return (
        f"{shadow} shadows the package `{package}` of audex-jax. Rename it, or use the command "
        "`audex-jax` (such as `audex-jax eval` or `audex-jax sweep`), which cannot be shadowed"
    )


def _is_our_command() -> bool:
    """Whether this process is `audex-jax`, or `python -m` with `audex_jax` or a module in it."""
    if sys.argv and Path(sys.argv[0]).stem == "audex-jax":
        return True
    return _module_being_run().partition(".")[0] == "audex_jax"


def _module_being_run() -> str:
    """NAME while `python -m NAME` imports the packages that hold it, and otherwise nothing."""
    if sys.argv[:1] != ["-m"] or len(sys.argv) > len(sys.orig_argv):
        return ""
    # The module's arguments end both lists, and NAME comes just before them.
    word = sys.orig_argv[-len(sys.argv)]
    return re.sub(r"^-[^m]*m", "", word)  # as in `-mNAME`


def _is_running_our_eval_module(shadow: Path) -> bool:
    """Whether this is such as `python -m eval.cer`, where we have that module and `shadow` not."""
    package, _, module = _module_being_run().partition(".")
    if package != "eval" or not module:
        return False
    return _has_module(INSTALL_FOLDER / "eval", module) and not _has_module(shadow, module)


def _has_module(folder: Path, name: str) -> bool:
    return PathFinder.find_spec(name, [str(folder)]) is not None


def _annotate_uncaught_errors(shadow: Path) -> None:
    """Add the explanation to the traceback of a program that dies for want of a name in `eval`."""
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if _is_missing_from_eval(error):
            error.add_note(_explain("eval", shadow))
        previous_hook(kind, error, trace)

    sys.excepthook = hook


def _is_missing_from_eval(error: BaseException) -> bool:
    if isinstance(error, AttributeError):
        return isinstance(error.obj, ModuleType) and error.obj.__name__ == "eval"
    if isinstance(error, ImportError):
        return str(error.name).partition(".")[0] == "eval"
    return False
