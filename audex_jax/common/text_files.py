"""Reading text files, which must be Unicode unless their encoding is given."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, reading

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # which starts like that of UTF-16
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A byte that could not be decoded, one of unmarked UTF-16, or ISO 2022's escape from ASCII.
NOT_TEXT = re.compile("[\udc80-\udcff\0-\x06]|\x1b\\$")


def decoded_lines(
    stream: IO[bytes],
    origin: StrPath,
    encoding: str | None = None,
    advice: str = "Give the file's --encoding, such as cp1252 or gbk, or save it as UTF-8",
) -> Iterator[str]:
    """Yield the lines of `stream`, as its byte order mark or `encoding` says, or else in UTF-8."""
    buffer = io.BufferedReader(stream)  # type: ignore[type-var]
    marked = (name for mark, name in BYTE_ORDER_MARKS.items() if buffer.peek(4).startswith(mark))
    codec = next(marked, encoding or "utf-8")
    try:
        with io.TextIOWrapper(buffer, codec, "surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if NOT_TEXT.search(line):
                    shown = NOT_TEXT.sub("\ufffd", line.strip())
                    fault = f"line {number} is not {codec.upper()} text: {shown!r:.60}"
                    raise InputError(f"{origin}, {fault}. {advice}")
                # Joined files repeat the byte order mark, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot read {origin} as {codec}: {error}. {advice}") from None


def read_text(path: StrPath) -> str:
    with reading(path), Path(path).expanduser().open("rb") as stream:
        return "".join(decoded_lines(stream, path, advice="Save it as UTF-8"))


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
