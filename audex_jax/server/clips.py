"""The clips and frames that a request brings along. None of them can be a path."""

import base64
import io
import re
from typing import Any

from audex_jax.audio.clips import Audio
from audex_jax.audio.decoding import Limit, decode
from audex_jax.audio.spans import Span
from audex_jax.options.schema import Options
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.server.schemas import ReferenceItem, SpeechFields

DATA_URI_PREFIX_OR_SPACE = re.compile(r"\Adata:[^,]{0,100};base64,|\s")
NOT_INLINE = "a clip must be inline, as a base64 data URI: the server opens no path or URL"


class ClipReader:
    """Reads one request's clips, which share the limits on their number and their samples.

    A table of codes may be `[T, codebooks]` or `[codebooks, T]`. A square one is taken for the
    latter only with `codebooks_first`.
    """

    def __init__(self, limits: Limits, codebooks: int = 0, codebooks_first: bool = False) -> None:
        self._max_clips = limits.clips
        self._clips_read = 0
        self._samples_left = limits.clip_samples
        self._codebooks = codebooks
        self._codebooks_first = codebooks_first

    def read_clip(self, content: Any, field: str) -> Audio:
        """Decode a file's bytes, or their base64. A refusal names the request's `field`."""
        self._clips_read += 1
        if self._clips_read > self._max_clips:
            raise RefusalError(f"give from 1 to {self._max_clips} clips", field)
        data = content if isinstance(content, bytes) else _decode_base64(content, field)
        samples, rate = decode(io.BytesIO(data), field, Span(), Limit(samples=self._samples_left))
        self._samples_left = max(self._samples_left - samples.size, 1)
        return samples, rate

    def read_reference(self, reference: ReferenceItem, field: str) -> dict[str, Any]:
        """Its `text`, and its `frames` or `audio`, as `speak` takes each of `previous_takes`."""
        if reference.vq_codes is not None:
            return {"text": reference.text, "frames": self._time_major(reference.vq_codes)}
        if not reference.clip:
            raise RefusalError(NOT_INLINE, field)
        return {"text": reference.text, "audio": self.read_clip(reference.clip, field)}

    def _time_major(self, table: list[Any]) -> list[Any]:
        """The table as `[T, codebooks]`. A malformed one is left for the model to refuse."""
        widths = {len(row) if isinstance(row, list) else 0 for row in table}
        is_rectangular = len(widths) == 1 and widths != {0}
        if not is_rectangular or len(table) != self._codebooks:
            return table
        is_square = widths == {self._codebooks}
        if is_square and not self._codebooks_first:
            return table
        return [list(frame) for frame in zip(*table, strict=True)]


def read_cloning_options(fields: SpeechFields, reader: ClipReader) -> Options:
    """The options of `speak` for the clips, codes and embeddings in a request."""
    options: Options = {
        "ref_text": fields.ref_text,
        "ref_words": fields.ref_words,
        "speaker_embedding": fields.speaker_embedding,
    }
    if fields.references:
        if fields.ref_audio is not None or fields.ref_text is not None:
            raise RefusalError("give either references or ref_audio and ref_text", "references")
        options |= _read_references(fields.references, reader)
    elif fields.ref_audio is not None:
        clips = [fields.ref_audio] if isinstance(fields.ref_audio, str) else fields.ref_audio
        if not clips:
            raise RefusalError(NOT_INLINE, "ref_audio")
        options["ref_audio"] = [reader.read_clip(clip, "ref_audio") for clip in clips]
    if fields.previous_takes:
        options["previous_takes"] = [
            reader.read_reference(take, "previous_takes") for take in fields.previous_takes
        ]
    return {name: value for name, value in options.items() if value is not None}


def _read_references(references: list[ReferenceItem], reader: ClipReader) -> Options:
    items = [reader.read_reference(reference, "references") for reference in references]
    texts = [item["text"] for item in items]
    if all("frames" in item for item in items):
        return {"ref_text": texts, "ref_frames": [item["frames"] for item in items]}
    if all("audio" in item for item in items):
        return {"ref_text": texts, "ref_audio": [item["audio"] for item in items]}
    raise RefusalError("give all references as clips, or all as vq_codes", "references")


def _decode_base64(text: Any, field: str) -> bytes:
    try:
        return base64.b64decode(DATA_URI_PREFIX_OR_SPACE.sub("", text), validate=True)
    except (TypeError, ValueError):
        raise RefusalError(NOT_INLINE, field) from None
