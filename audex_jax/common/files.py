"""Writing files whole or not at all, and naming the file when that fails."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from audex_jax.common import hosts
from audex_jax.common.errors import InputError

StrPath = str | os.PathLike[str]

UNFINISHED_SUFFIX = ".unfinished-save"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]+\.partial")


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turn a failure to read in the block into an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {_reason(error)}") from None


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn a failure to write in the block into an `InputError` that names `path`.

    The system's error for a full disk does not name the file.
    """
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
    changed = [name for name, value in as_stored.items() if earlier.get(name) != value]
    if changed:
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
    file = Path(path).expanduser()
    if file.exists() and not file.is_file():  # a pipe or a device cannot be replaced
        with writing(path):
            file.write_bytes(data)
        return file
    with replacing(path) as partial:
        partial.write_bytes(data)
    return file


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()  # a symbolic link is written through
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    with writing(path):
        try:
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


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


def check_holds_no_other_files(folder: Path, ours: Collection[str] = ()) -> None:
    """Refuse to begin work in a folder whose files it could overwrite, apart from `ours`."""
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    if any(not name.startswith(".") and name not in ours for name in names):
        raise InputError(f"{folder} holds other files; choose a new folder")


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writes left in a folder of ours. The caller must hold its lock."""
    for path in list(folder.rglob(".*.partial")):
        if not PARTIAL_NAME.fullmatch(path.name):
            continue
        with writing(path):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def check_outside(path: StrPath, model: Path | None) -> Path:
    """Refuse a `path` inside the folder `model`, and return it resolved."""
    target = Path(path).expanduser().resolve()
    if model and target.is_relative_to(model.resolve()):
        raise InputError(f"cannot write {path}: it is in the model's own folder")
    return target


def check_new_folder(path: StrPath, outside: Path | None = None) -> Path:
    """Refuse a `path` that holds anything or lies within `outside`, and return it resolved."""
    target = check_outside(path, outside)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"cannot write {path}: it exists and is not an empty folder")
    return target


@contextmanager
def new_folder(
    path: StrPath, outside: Path | None = None, is_shared: bool = False
) -> Iterator[Path]:
    """Yield a folder to fill, which appears at `path` only once it is whole.

    With `is_shared` all hosts fill the same folder, and the first one makes and moves it.
    What a killed save leaves is in plain sight, and the next save to `path` clears it.
    """
    target = check_new_folder(path, outside)
    unfinished = target.with_name(target.name + UNFINISHED_SUFFIX)
    staging = unfinished / target.name
    is_writer = not is_shared or hosts.is_leader()
    synchronised = hosts.together if is_shared else nullcontext
    # The lock is released before the folder that holds its file is deleted.
    with writing(path), ExitStack() as cleanup, ExitStack() as lock:
        with synchronised():
            if is_writer:
                lock.enter_context(locked_folder(unfinished, "save"))
                cleanup.callback(shutil.rmtree, unfinished, ignore_errors=True)
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
        yield staging
        with synchronised():
            if is_writer:
                staging.replace(target)


def write_json(path: StrPath, value: Any) -> Path:
    """Write `value` as strict JSON, whole or not at all."""
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    return write_whole(path, text + "\n")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
