"""Digests, and file names that are safe on any disk."""

import hashlib
import json
import re
from collections.abc import Collection
from typing import Any

RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def digest(content: bytes) -> str:
    """The first 16 hexadecimal digits of the content's SHA-256."""
    return hashlib.sha256(content).hexdigest()[:16]


def key_of(*parts: Any) -> str:
    """A digest of values that JSON can hold."""
    return digest(json.dumps(parts, sort_keys=True).encode())


def file_stem(name: str, taken: Collection[str] = ()) -> str:
    """A safe file name for `name`, which is `name` itself where possible.

    It differs from the casefolded names in `taken` even on a disk that ignores case.
    """
    stem = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[.-]', "_", name)
    stem = stem.encode()[:200].decode(errors="ignore")
    if stem != name or stem.casefold() in taken or RESERVED_ON_WINDOWS.fullmatch(stem):
        stem = f"{digest(name.encode())[:8]}-{stem}"
    while stem.casefold() in taken:
        stem = f"{digest(stem.encode())[:8]}{stem[8:]}"
    return stem


def folder_name(label: str, taken: Collection[str] = ()) -> str:
    """A safe folder name for a cell's label."""
    return file_stem(label.replace(", ", "_").replace(" ", "-"), taken)
