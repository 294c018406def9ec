"""A manifest's file, seen as lines or as rows of cells. It is read once, and never held whole."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Generic, NamedTuple, TypeVar

from more_itertools import spy

from audex_jax.common.errors import InputError
from audex_jax.common.text_files import decoded_lines
from audex_jax.data.formats.delimited import TableRow, find_delimiter, split_into_rows
from audex_jax.data.formats.spreadsheets import SHEET_SUFFIXES, read_sheet_rows
from audex_jax.data.records import ManifestOptions

HEAD_SIZE = 1000  # the lines by which a layout is chosen; it is then held to for all the rest
# What pasting leaves behind: code fences, and terminal colours, which JSON escapes.
PASTING_DEBRIS = re.compile(r"^```\w*$|(?:\x1b|\\u001[bB])\[[\d;]*m")
# A first line such as `sep=;` tells Excel the delimiter.
EXCEL_HINT = re.compile(r'"?sep=."?[,;\t]*\n')

Item = TypeVar("Item")


class Peeked(NamedTuple, Generic[Item]):
    """A stream, with a copy of its first items."""

    head: list[Item]
    all: Iterator[Item]


@dataclass
class Source:
    """A file or a folder, with what the user has said about it."""

    path: Path
    options: ManifestOptions
    content: bytes | None = None  # of a file that has been read already, such as standard input

    @property
    def suffix(self) -> str:
        """The file's suffix in lower case, without its dot or a `.gz` after it."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")

    @property
    def kind(self) -> str:
        """The format that the user gave, or else the suffix."""
        return self.options.format or self.suffix

    @property
    def is_sheet(self) -> bool:
        return self.kind in SHEET_SUFFIXES

    @cached_property
    def lines(self) -> Peeked[str]:
        """All of its lines. The head has those that are not blank, without the space around."""
        head, lines = spy(self._read_lines(), HEAD_SIZE)
        return Peeked([line.strip() for line in head if line.strip()], lines)

    @cached_property
    def delimiter(self) -> str | None:
        """What parts its cells, or None if it is no table."""
        if self.is_sheet:
            return "\t"
        return find_delimiter(self.lines.head, self.kind, self.options)

    @cached_property
    def rows(self) -> Peeked[TableRow]:
        """Its rows that are not blank. Without a delimiter, each is a line in one cell."""
        if self.is_sheet:
            rows = read_sheet_rows(self.path, self.options.column_name)
        else:
            is_declared = self.options.format in ("csv", "tsv")
            rows = split_into_rows(self.lines.all, self.delimiter, self.path, is_declared)
        return Peeked(*spy(rows, HEAD_SIZE))

    def origin(self, line: int) -> str:
        """What a message calls a line."""
        return f"{self.path}, line {line}"

    def other(self, path: Path) -> "Source":
        """Another file of the same corpus, in the same encoding."""
        return Source(path, ManifestOptions(encoding=self.options.encoding))

    def decode(self) -> Iterator[str]:
        """Yield its lines just as they are."""
        try:
            with self._open() as stream:
                yield from decoded_lines(stream, self.path, self.options.encoding)  # type: ignore[arg-type]
        except (EOFError, zlib.error) as error:
            raise InputError(f"cannot read {self.path}: {error}") from None

    def _open(self) -> IO[bytes] | gzip.GzipFile:
        if self.path.suffix.lower() == ".gz":
            return gzip.open(self.path)
        if self.content is not None:
            return io.BytesIO(self.content)
        return self.path.open("rb")

    def _read_lines(self) -> Iterator[str]:
        for index, line in enumerate(self.decode()):
            if index == 0 and EXCEL_HINT.fullmatch(line):
                yield "\n"  # so that the other lines keep their numbers
            else:
                yield PASTING_DEBRIS.sub("", line).replace("\u00a0", " ")
