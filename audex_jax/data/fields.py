"""Validating the values in a manifest's row, and finding the files that they name."""

import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from audex_jax.audio.clips import Audio, is_audio
from audex_jax.common.errors import InputError
from audex_jax.text.splitting import check_text

UNPRINTABLE = re.compile("[\0\ud800-\udfff]")  # NUL and lone surrogates


def get_text(fields: Mapping[str, Any]) -> str:
    """A row's text, which must not be blank."""
    return check_text(get_string(fields, "text") or "")


def get_string(fields: Mapping[str, Any], name: str) -> str | None:
    """A field without the space around it, or None if it is missing or blank."""
    value = fields.get(name)
    if value is None:
        return None
    if not isinstance(value, str) or UNPRINTABLE.search(value):
        raise InputError(f"{name} should be text, not {value!r:.40}")
    return value.strip() or None


def get_identifier(fields: Mapping[str, Any], name: str) -> str | None:
    """Like `get_string`, for a field that may also be a number."""
    value = fields.get(name)
    if isinstance(value, Real):
        return str(value).removesuffix(".0")
    return get_string(fields, name)


def find_clip(folder: Path, value: Any, what: str) -> Audio | None:
    """The audio in a field: a path from `folder`, or the audio itself. None if it is blank.

    `what` names the clip in an error.
    """
    if callable(value):  # a corpus looks it up on demand
        value = value()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if _is_blank(value):
        return None
    if _is_path_without_bytes(value):
        return find_file(folder, value.get("path"), what)
    if isinstance(value, str) or not is_audio(value):
        return find_file(folder, value, what)
    return value


def find_file(folder: Path, name: Any, what: str) -> Path:
    """The file of this `name`, from `folder` or from `clips/` in it, as Common Voice has them."""
    if not isinstance(name, str) or UNPRINTABLE.search(name):
        raise InputError(f"the {what} should be a path, not {name!r:.40}")
    as_written = os.path.expanduser(name.strip())
    with_slashes = os.path.expanduser(name.strip().replace("\\", "/"))
    for parent in (folder, folder / "clips"):
        for relative_path in (as_written, with_slashes):
            if os.path.isfile(parent / relative_path):
                return parent / relative_path
    raise InputError(f"there is no {what} {folder / as_written}")


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, Mapping):
        return len(value) == 0
    return value is None


def _is_path_without_bytes(value: Any) -> bool:
    """Whether `value` is a cell of Hugging Face's audio column that only names a file."""
    return isinstance(value, dict) and set(value) <= {"path", "bytes"} and not value.get("bytes")
