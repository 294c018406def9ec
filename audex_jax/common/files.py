"""Writing files whole or not at all, and naming the file when that fails."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from audex_jax.common import hosts
from audex_jax.common.errors import InputError

StrPath = str | os.PathLike[str]

UNFINISHED = ".unfinished-save"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]+\.partial")


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {_reason(error)}") from None


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """A full disk's error does not name the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {_reason(error)}") from None


def read_bytes(path: StrPath) -> bytes:
    with reading(path):
        return Path(path).expanduser().read_bytes()


def check_format(fields: Any, newest: int, path: StrPath, what: str) -> None:
    """Refuse a file that is not `what`, or that a later release wrote."""
    version = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is not {what}")
    if version > newest:
        raise InputError(f"{path} has format {version}; upgrade audex-jax to read it")


def check_resumable(
    folder: Path, earlier: Mapping[str, Any], identity: Mapping[str, Any], work: str
) -> None:
    """Refuse to add to work that was begun under another `identity`."""
    as_stored = json.loads(json.dumps(identity))
    if changed := [name for name, value in as_stored.items() if earlier.get(name) != value]:
        raise InputError(
            f"{folder} holds {work} from other settings (different {', '.join(changed)}); "
            "choose another folder"
        )


def check_writable(path: StrPath) -> None:
    """Fail now, rather than after the work whose result belongs at `path`."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {target.parent}")


def write_whole(path: StrPath, content: bytes | str) -> Path:
    """Replace `path` in one move, so that a failure leaves the old file as it was."""
    check_writable(path)
    data = content.encode() if isinstance(content, str) else content
    given = Path(path).expanduser()
    target = given.resolve()
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    with writing(path):
        if given.exists() and not given.is_file():  # a pipe or a device cannot be replaced
            given.write_bytes(data)
            return given
        try:
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return given


@contextmanager
def locked_folder(folder: Path, work: str) -> Iterator[None]:
    """Make `folder`, and keep other processes out of it."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another {work} is running in {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    with lock:
        yield


def check_holds_no_other_files(folder: Path) -> None:
    """Refuse to begin work in a folder whose files it could overwrite."""
    if folder.is_dir() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} holds other files; choose a new folder")


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writes left in a folder of ours. The caller must hold its lock."""
    for path in list(folder.rglob(".*.partial")):
        if PARTIAL_NAME.fullmatch(path.name):
            with writing(path):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def check_outside(path: StrPath, model: Path | None) -> Path:
    target = Path(path).expanduser().resolve()
    if model and target.is_relative_to(model.resolve()):
        raise InputError(f"cannot write {path}: it is in the model's own folder")
    return target


def check_new_folder(path: StrPath, outside: Path | None = None) -> Path:
    """The full path of a folder that can be written without touching anything that exists."""
    target = check_outside(path, outside)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"cannot write {path}: it exists and is not an empty folder")
    return target


@contextmanager
def new_folder(
    path: StrPath, outside: Path | None = None, is_shared: bool = False
) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is whole. Hosts may share one.

    What a killed save leaves is in plain sight, and the next save to `path` clears it.
    """
    target = check_new_folder(path, outside)
    unfinished = target.with_name(target.name + UNFINISHED)
    is_writer = not is_shared or hosts.is_leader()
    in_step = hosts.together if is_shared else nullcontext
    with writing(path), ExitStack() as cleanup, ExitStack() as lock:
        with in_step():
            if is_writer:
                lock.enter_context(locked_folder(unfinished, "save"))
                cleanup.callback(shutil.rmtree, unfinished, ignore_errors=True)
                shutil.rmtree(unfinished / target.name, ignore_errors=True)
                (unfinished / target.name).mkdir()
        yield unfinished / target.name
        with in_step():
            if is_writer:
                (unfinished / target.name).replace(target)


def write_json(path: StrPath, value: Any) -> Path:
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    return write_whole(path, text + "\n")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
