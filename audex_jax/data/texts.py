"""Reading a file as one text to speak."""

from pathlib import Path
from typing import NamedTuple

from audex_jax.common.errors import InputError
from audex_jax.data.fields import get_string
from audex_jax.data.readers import read_source
from audex_jax.data.records import ManifestOptions, ManifestRecord
from audex_jax.data.source import Source


class Text(NamedTuple):
    """What a file says, with the row that shows how it was read."""

    text: str
    first_record: ManifestRecord


def read_as_text(content: bytes, path: Path, options: ManifestOptions) -> Text:
    """The prose that the file at `path` has as its `content`, or else the texts of its rows."""
    source = Source(path, options, content)
    records = list(read_source(source))
    if not records:
        raise InputError(f"{path} is blank")
    if records[0].layout == "lines" and source.delimiter is None:  # its paragraphs are kept
        return Text("".join(source.decode()), records[0])
    # A sentence may run over several cues.
    joint = " " if records[0].layout in ("srt", "vtt") else "\n"
    texts = (get_string(record.fields, "text") or "" for record in records)
    return Text(joint.join(texts), records[0])
