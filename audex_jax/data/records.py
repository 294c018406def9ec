"""The rows of a `.lst`, TSV, CSV, JSONL or plain file, as fields under our names."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, read_text
from audex_jax.data.tables import Row, read_rows

COLUMN_NAMES = {
    "id": ("id", "utt", "utt_id", "utterance_id", "key", "name"),
    "text": ("text", "sentence", "target_text", "gen_text", "transcript"),
    "ref_text": ("ref_text", "prompt_text", "reference_text"),
    "ref_audio": ("ref_audio", "prompt_wav", "prompt_audio", "reference_audio", "ref_wav"),
    # These are for training.
    "audio": (
        "audio",
        "wav",
        "audio_path",
        "wav_path",
        "audio_filepath",
        "file_name",
        "path",
        "file",
    ),
    "frames": ("frames", "codes"),
    "words": ("words",),
}
# Without a header the number of fields gives their meaning, as in seed-tts-eval's lists.
LAYOUTS = {
    1: ("text",),
    2: ("id", "text"),
    3: ("id", "text", "ref_audio"),
    4: ("id", "ref_text", "ref_audio", "text"),
    5: ("id", "ref_text", "ref_audio", "text", "audio"),
}
MAX_TITLE_ROWS = 10
ID_LIKE = r"(?:[^\s,;]*[\d_-][^\s,;]*|\w)"
# What pasting leaves behind: code fences and terminal colours.
DEBRIS = re.compile(r"^```\w*$|\x1b\[[\d;]*m", re.MULTILINE)

Record = tuple[int, dict[str, Any]]  # a line's number, and its fields


def read_records(path: StrPath) -> Iterator[Record]:
    text, file = DEBRIS.sub("", read_text(path)).replace("\u00a0", " "), Path(path).expanduser()
    suffix = file.suffix.lower()
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix in (".jsonl", ".json") and text.lstrip().startswith("["):
        raise InputError(f"{file} is one JSON list; write one object on each line instead")
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        return _json_records(lines, file)
    if suffix == ".lst":
        return _table_records(read_rows(text, "|", str(file)), file, "|")
    is_tabbed = bool(lines) and all("\t" in line.strip() for _, line in lines)
    if suffix not in (".csv", ".tsv") and not is_tabbed:
        return ((number, {"text": line}) for number, line in lines)
    text = re.sub(r'\A"?sep=."?(?=\n)', "", text)  # a note that Excel reads
    delimiter = _delimiter([line for _, line in lines], "," if suffix == ".csv" else "\t")
    return _table_records(read_rows(text, delimiter, str(file)), file, delimiter)


def _json_records(lines: list[tuple[int, str]], file: Path) -> Iterator[Record]:
    for number, line in lines:
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too complex")
            raise InputError(f"{file}, line {number}: not a JSON object ({reason})") from None
        if not isinstance(fields, dict):
            raise InputError(f"{file}, line {number}: each line should be one JSON object")
        yield number, dict(zip(_columns(list(fields)), fields.values(), strict=True))


def _columns(header: list[str]) -> list[str]:
    """Our name for each column, or an empty one. Of several spellings the first listed wins."""
    names = [re.sub(r"[\s-]+", "_", cell.strip(' \t"#\u00a0').lower()) for cell in header]
    columns = [""] * len(header)
    for column, spellings in COLUMN_NAMES.items():
        if spelling := next((spelling for spelling in spellings if spelling in names), None):
            columns[names.index(spelling)] = column
    return columns


def _delimiter(lines: list[str], usual: str) -> str:
    """The one that reveals a header, or else the one that is on every line."""
    headers = [
        (len(cells), delimiter == usual, delimiter)
        for line in lines[:MAX_TITLE_ROWS]
        for delimiter in ",;\t|"
        if "text" in _columns(cells := line.split(delimiter))
    ]
    if headers:
        return max(headers)[2]
    if usual == "\t" and all(usual in line for line in lines):
        return usual
    after_ids = (d for d in "\t;," if all(re.match(f"{ID_LIKE}{d}\\S", line) for line in lines))
    return next(after_ids, usual)


def _table_records(rows: list[Row], file: Path, delimiter: str) -> Iterator[Record]:
    def is_header(row: Row) -> bool:
        columns = _columns(row.cells)
        # One known name among others could be a sentence that reads "text".
        return "text" in columns and (row is rows[0] or any(map(bool, set(columns) - {"text"})))

    header = next(filter(is_header, rows[:MAX_TITLE_ROWS]), None)
    if header is None:
        yield from _headless_records(rows, file, delimiter)
        return
    columns = _columns(header.cells)
    width = max(index for index, cell in enumerate(header.cells) if cell) + 1
    for line, cells in rows[rows.index(header) + 1 :]:
        if any(cells[width:]):
            raise InputError(
                f"{file}, line {line}: more fields than the header's {width}; "
                f"put text that holds {delimiter!r} in quotation marks"
            )
        if cells != header.cells:  # files joined end to end repeat it
            yield line, dict(zip(columns, cells, strict=False))


def _headless_records(rows: list[Row], file: Path, delimiter: str) -> Iterator[Record]:
    advice = "add a header row that names the columns (id, text, ref_audio, ref_text)"
    widths = [max(index for index, cell in enumerate(cells) if cell) + 1 for _, cells in rows]
    for (line, cells), width in zip(rows, widths, strict=True):
        # A seed-tts-eval list may mix layouts. In a table that means a stray or missing delimiter.
        if width not in LAYOUTS or (width == 1 if delimiter == "|" else width != widths[0]):
            raise InputError(
                f"{file}, line {line}: cannot tell what {width} field(s) mean; {advice}"
            )
        # After a comma or a semicolon, even one plain word may be the start of a sentence.
        if width > 1 and not re.fullmatch(ID_LIKE if delimiter in ",;" else r"\S+", cells[0]):
            raise InputError(
                f"{file}, line {line}: is {cells[0]!r:.40} an id or text? Please {advice}"
            )
        yield line, dict(zip(LAYOUTS[width], cells, strict=False))
