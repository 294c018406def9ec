"""Reading text files as people save them."""

import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, reading


def decoded_lines(stream: IO[bytes], origin: StrPath, encoding: str | None = None) -> Iterator[str]:
    """Each line is guessed by itself, so that one stray byte cannot garble the others."""
    stream, has_warned = io.BufferedReader(stream), False  # type: ignore[type-var]
    if not encoding and stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    try:
        for number, line in enumerate(io.TextIOWrapper(stream, encoding or "latin-1"), 1):
            if not encoding and not line.isascii():
                import ftfy  # slow to import

                line, guess = ftfy.guess_bytes(line.encode("latin-1"))
                if not (guess.startswith("utf") or has_warned or "\0" in line):
                    has_warned = True
                    warnings.warn(
                        f"{origin}, line {number} is not UTF-8, and was read as Windows-1252: "
                        f"{line.strip()!r:.100}. If that is wrong, give the file's --encoding",
                        stacklevel=1,
                    )
            if "\0" in line:
                raise InputError(f"{origin} is not a text file, or needs its --encoding")
            yield line.lstrip("\ufeff").rstrip("\x1a")  # files joined end to end repeat the mark
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot read {origin} as {encoding}: {error}") from None


def read_text(path: StrPath, encoding: str | None = None) -> str:
    with reading(path), Path(path).expanduser().open("rb") as stream:
        return "".join(decoded_lines(stream, path, encoding))


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def check_plain(start: str, origin: StrPath) -> None:
    """Markup would be spoken."""
    for mark, kind in (
        ("{\\rtf", "rich text"),
        ("<!doctype", "HTML"),
        ("<html", "HTML"),
        ("<?xml", "XML"),
        ("%pdf", "a PDF"),
    ):
        if start.lstrip()[:20].lower().startswith(mark):
            raise InputError(f"{origin} is {kind}; save it as plain text")
