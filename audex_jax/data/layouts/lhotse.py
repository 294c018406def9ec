"""Lhotse's cuts and supervisions.

A row's `audio` is a function that looks the clip up. So a corpus whose audio cannot be read still
serves as a list of sentences.
"""

import json
from functools import cached_property, partial
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import reading
from audex_jax.data.columns import match_columns
from audex_jax.data.fields import find_above
from audex_jax.data.source import Source

Fields = dict[str, Any]


class LhotseRows:
    """Turns the objects of one manifest into rows, if they are Lhotse's."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def read(self, fields: Fields) -> list[Fields]:
        """A row for a supervision, or for each that a cut has. Any other object gives none."""
        if "supervisions" in fields or "tracks" in fields:
            return self._read_cut(fields)
        is_supervision = fields.keys() >= {"id", "recording_id", "start", "duration"}
        if is_supervision and not {"audio", "frames"} & set(match_columns(tuple(fields))):
            return [self._make_row(fields["id"], fields, cut=None)]
        return []

    def _read_cut(self, cut: Fields) -> list[Fields]:
        supervisions = cut.get("supervisions")
        if (
            not supervisions
            or not isinstance(supervisions, list)
            or not all(isinstance(supervision, dict) for supervision in supervisions)
        ):
            raise InputError("the cut has no supervisions of its own, and so no text")
        if len(supervisions) == 1:
            return [self._make_row(cut.get("id"), supervisions[0], cut)]
        return [self._make_row(part.get("id"), part, cut) for part in supervisions]

    def _make_row(self, row_id: Any, supervision: Fields, cut: Fields | None) -> Fields:
        text_name = self._source.options.column_name or "text"
        text = supervision.get(text_name)
        if text is None and isinstance(supervision.get("custom"), dict):
            text = supervision["custom"].get(text_name)
        return {
            "id": row_id,
            "text": text,
            "language": supervision.get("language"),
            "audio": partial(self._find_audio, supervision, cut),
        }

    @cached_property
    def _recordings(self) -> dict[str, Fields]:
        """The recordings beside a manifest of supervisions, by their ids."""
        name = self._source.path.name.replace("supervision", "recording")
        file = self._source.other(self._source.path.with_name(name))
        if file.path == self._source.path or not file.path.is_file():
            return {}
        with reading(file.path):
            if "".join(file.lines.head).startswith("["):
                recordings = json.loads("".join(file.lines.all))
            else:
                recordings = [json.loads(line) for line in file.lines.all if line.strip()]
        return {recording["id"]: recording for recording in recordings}

    def _find_audio(self, supervision: Fields, cut: Fields | None) -> Fields:
        try:
            if cut is None:
                cut = {"recording": self._find_recording(supervision["recording_id"])}
            return self._locate(supervision, cut)
        except (TypeError, LookupError, AttributeError):
            raise InputError("the recording is not as Lhotse writes it") from None

    def _find_recording(self, recording_id: str) -> Fields:
        if recording_id not in self._recordings:
            raise InputError(
                f"there is no recording {recording_id!r:.60}; it should be in a file beside this "
                "one, with `recordings` in its name where this one has `supervisions`"
            )
        return self._recordings[recording_id]

    def _locate(self, supervision: Fields, cut: Fields) -> Fields:
        """The file, the span and the channels that a `supervision` covers."""
        recording = cut.get("recording") or {}
        transforms = {transform.get("name") for transform in recording.get("transforms") or ()}
        is_changed = bool(transforms - {"Resample"})

        channel = supervision.get("channel", cut.get("channel", 0))
        channels = channel if isinstance(channel, list) else [channel]
        files = [file for file in recording.get("sources", ()) if channels[0] in file["channels"]]
        if is_changed or not files or files[0].get("type") != "file":
            raise InputError("only a recording that is an unchanged audio file can be read")
        file = files[0]

        indices = [index for index, number in enumerate(file["channels"]) if number in channels]
        selected: int | list[int] | None = indices
        if not isinstance(channel, list):
            selected = indices[0]
        elif len(indices) == len(file["channels"]):
            selected = None
        return {
            "path": find_above(self._source.path, file["source"]),
            "offset": cut.get("start", 0) + supervision.get("start", 0),
            "duration": supervision.get("duration", cut.get("duration")),
            "channel": selected,
        }
