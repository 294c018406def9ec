"""Reading text files as people save them, and writing files whole or not at all."""

import codecs
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError

StrPath = str | os.PathLike[str]

_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: StrPath) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {_reason(error)}") from None


def read_text(path: StrPath) -> str:
    return decode_text(read_bytes(path), str(path))


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with any line endings made `\\n`."""
    encoding = next((name for mark, name in _MARKED_ENCODINGS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _as_western(data) if encoding == "utf-8" else ""
        if not text:
            line = data[: error.start].count(b"\n") + 1
            raise InputError(f"{origin}, line {line}: not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{origin} is not a text file; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _as_western(data: bytes) -> str:
    """The text in Windows-1252, or nothing if long runs of high bytes suggest another script."""
    if b"\xff" * 4 in bytes(0xFF if byte > 0x7F else 0 for byte in data):
        return ""
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return ""


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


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
    try:
        if given.exists() and not given.is_file():  # a pipe or a device cannot be replaced
            given.write_bytes(data)
            return given
        try:
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {_reason(error)}") from None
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
        raise InputError(f"cannot use {folder} for results: {error.strerror}") from None
    with lock:
        yield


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
def new_folder(path: StrPath, outside: Path | None = None) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is whole."""
    target = check_new_folder(path, outside)
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {_reason(error)}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_json(path: StrPath, value: Any) -> Path:
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    return write_whole(path, text + "\n")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
