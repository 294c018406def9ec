"""The clips and frames that a request brings along. None of them can be a path."""

import base64
import io
import re
from collections.abc import Mapping
from typing import Any

from audex_jax.audio.clips import Audio
from audex_jax.audio.decoding import Limit, Span, decode
from audex_jax.options.schema import Options
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError, typed

CLIP_KEYS = ("audio_path", "audio", "ref_audio", "data")


class Inline:
    """Reads one request's clips, which share a limit."""

    def __init__(self, limits: Limits, codebooks: int = 0, codebooks_first: bool = False) -> None:
        self._limits, self._clips, self._samples = limits, 0, limits.clip_samples
        self._codebooks, self._codebooks_first = codebooks, codebooks_first

    def clip(self, value: Any, field: str) -> Audio:
        """From a file's bytes, or from base64."""
        self._clips += 1
        if self._clips > self._limits.clips:
            raise RefusalError(f"give from 1 to {self._limits.clips} clips", field)
        data = value if isinstance(value, bytes) else _unwrapped(value, field)
        samples, rate = decode(io.BytesIO(data), field, Span(), Limit(samples=self._samples))
        self._samples = max(self._samples - samples.size, 1)
        return samples, rate

    def voice(self, fields: Mapping[str, Any]) -> Options:
        kinds = {
            "ref_audio": str | list,
            "ref_text": str | list,
            "ref_words": list | dict,
            "speaker_embedding": list,
        }
        options = {key: typed(fields, key, kind) for key, kind in kinds.items() if key in fields}
        if references := self._items(fields, "references"):
            if {"ref_audio", "ref_text"} & set(options):
                raise RefusalError("give either references or ref_audio and ref_text", "references")
            options["ref_text"] = [own["text"] for own in references]
            if all("frames" in own for own in references):
                options["ref_frames"] = [own["frames"] for own in references]
            elif any("frames" in own for own in references):
                raise RefusalError("give all references as clips, or all as vq_codes", "references")
            else:
                options["ref_audio"] = [own["audio"] for own in references]
        elif (given := options.get("ref_audio")) is not None:
            clips = given if isinstance(given, list) and given else [given]
            options["ref_audio"] = [self.clip(clip, "ref_audio") for clip in clips]
        if takes := self._items(fields, "previous_takes"):
            options["previous_takes"] = takes
        return options

    def _items(self, fields: Mapping[str, Any], name: str) -> list[Options]:
        items, known = typed(fields, name, list, []), {*CLIP_KEYS, "text", "vq_codes", "media_type"}
        if not all(isinstance(item, dict) and set(item) <= known for item in items):
            raise RefusalError(f"each of {name} has a text, and audio_path or vq_codes", name)
        return [{"text": typed(own, "text", str | None)} | self._spoken(own, name) for own in items]

    def _spoken(self, item: Mapping[str, Any], name: str) -> Options:
        if (table := typed(item, "vq_codes", list | None)) is None:
            return {"audio": self.clip(next(filter(None, map(item.get, CLIP_KEYS)), None), name)}
        widths = {len(row) if isinstance(row, list) else 0 for row in table}
        could_be_either = widths == {self._codebooks}
        is_by_codebook = len(table) == self._codebooks and len(widths) == 1 and widths != {0}
        if is_by_codebook and (self._codebooks_first or not could_be_either):
            table = list(map(list, zip(*table, strict=True)))
        return {"frames": table}


def _unwrapped(value: Any, field: str) -> bytes:
    try:
        return base64.b64decode(re.sub(r"\Adata:[^,]{0,100};base64,|\s", "", value), validate=True)
    except (TypeError, ValueError):
        raise RefusalError(
            "a clip must be inline, as a base64 data URI: the server opens no path or URL", field
        ) from None
