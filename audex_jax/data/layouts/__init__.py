"""The table of named layouts, and the choice among them.

The first that matches the start of a file is its layout, and every later row must fit that too.
If none matches, nothing is guessed: the user is asked.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from audex_jax.common.errors import InputError
from audex_jax.data.layouts import corpora, kaldi, lists, objects, subtitles, tables, webdataset
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

Test = Callable[[Source], bool]


class Layout(NamedTuple):
    """One way in which a file or a folder holds rows."""

    name: str
    matches: Test
    read: Callable[[Source], Iterator[ManifestRecord]]
    has_bare_texts: bool = False  # which nothing labels as texts, so that they may be anything


def _holds(pattern: str) -> Test:
    return lambda source: source.path.is_dir() and any(source.path.glob(pattern))


def _has_suffix(*suffixes: str) -> Test:
    return lambda source: source.suffix in suffixes


def _opens_with(pattern: str) -> Test:
    return lambda source: re.match(pattern, "\n".join(source.lines.head)) is not None


FILE_LAYOUTS = (
    Layout("vctk", _holds(corpora.VCTK_TEXTS), corpora.read_vctk),  # the next walks a whole tree
    Layout("libritts", _holds(corpora.LIBRITTS_TEXTS), corpora.read_libritts),
    Layout("clips", lambda source: source.path.is_dir(), corpora.read_clips, has_bare_texts=True),
    Layout("parquet", _has_suffix("parquet"), objects.read_parquet),
    Layout("webdataset", _has_suffix("tar", "tgz"), webdataset.read_shard, has_bare_texts=True),
    Layout("vtt", _opens_with("WEBVTT"), subtitles.read_vtt),
    Layout("srt", _opens_with(r"\d+\n\d+:.*-->"), subtitles.read_srt),
    Layout("json", _opens_with(r"""\[\s*[{"']"""), objects.read_json_list),
    Layout("jsonl", _opens_with(r"""\{\s*["']"""), objects.read_json_lines),
    Layout("jsonl", _has_suffix("json", "jsonl", "ndjson"), objects.read_json_lines),
    Layout("kaldi", kaldi.is_text_file, kaldi.read_text_file),
)
ROW_LAYOUTS = (
    Layout("table", tables.has_header, tables.read_by_header),
    Layout("table", lambda source: source.options.column is not None, tables.read_by_number),
    *(Layout(form.name, form.matches, form.read, has_bare_texts=True) for form in lists.LIST_FORMS),
)
LAYOUTS = (*FILE_LAYOUTS, *ROW_LAYOUTS)
TABLE_FORMATS = ("csv", "tsv", "xlsx")  # which say how cells are stored, and not what they mean
FORMATS = tuple(sorted({*TABLE_FORMATS, *(layout.name for layout in LAYOUTS)} - {"table"}))


def choose_layout(source: Source) -> Layout:
    """The layout that the user named, or else the first that matches."""
    format = source.options.format
    if format not in (None, *FORMATS):
        raise InputError(f"format should be one of {', '.join(FORMATS)}, not {format!r:.40}")
    if format not in (None, *TABLE_FORMATS, *lists.NAMES):
        return next(layout for layout in FILE_LAYOUTS if layout.name == format)

    for layout in ROW_LAYOUTS if format or source.is_sheet else LAYOUTS:
        if layout.matches(source):
            return layout
    line, cells = source.rows.head[0]
    raise InputError(
        f"{source.origin(line)}: cannot tell what the fields {cells!r:.100} are. {tables.ADVICE}"
    )
