"""Reading text files as people save them."""

import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, reading

UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
# How each kind of marked-up file starts, in lower case.
MARKUP_SIGNATURES = {
    "{\\rtf": "rich text",
    "<!doctype": "HTML",
    "<html": "HTML",
    "<?xml": "XML",
    "%pdf": "a PDF",
}


def decoded_lines(stream: IO[bytes], origin: StrPath, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of `stream`, in `encoding` or else in the one that they seem to have."""
    stream = io.BufferedReader(stream)  # type: ignore[type-var]
    if not encoding and stream.peek(2)[:2] in UTF16_MARKS:
        encoding = "utf-16"
    try:
        lines = io.TextIOWrapper(stream, encoding) if encoding else _guess_lines(stream, origin)
        for line in lines:
            if "\0" in line:
                raise InputError(f"{origin} is not a text file, or needs its --encoding")
            # Files joined end to end repeat the byte order mark, and DOS ends a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot read {origin} as {encoding}: {error}") from None


def _guess_lines(stream: IO[bytes], origin: StrPath) -> Iterator[str]:
    """Decode each line by a guess made for it alone, so that a stray byte garbles no other."""
    has_warned = False
    # Latin-1 maps each byte to one character, so a line's bytes can be had back.
    for number, raw_line in enumerate(io.TextIOWrapper(stream, "latin-1"), 1):
        if raw_line.isascii():
            yield raw_line
            continue
        import ftfy  # slow to import

        line, guess = ftfy.guess_bytes(raw_line.encode("latin-1"))
        is_binary = "\0" in line  # which the caller refuses
        if not (guess.startswith("utf") or is_binary or has_warned):
            has_warned = True
            warnings.warn(
                f"{origin}, line {number} is not UTF-8, and was read as Windows-1252: "
                f"{line.strip()!r:.100}. If that is wrong, give the file's --encoding",
                stacklevel=1,
            )
        yield line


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
    """Refuse a file whose `start` shows that it holds markup, which would be spoken."""
    opening = start.lstrip()[:20].lower()
    for signature, kind in MARKUP_SIGNATURES.items():
        if opening.startswith(signature):
            raise InputError(f"{origin} is {kind}; save it as plain text")
