"""The layouts that speech corpora come in: Hugging Face's folders, Kaldi's, and Lhotse's cuts.

The `audio` of a row of Kaldi's or Lhotse's is a function that looks the clip up. So a corpus whose
audio cannot be read still serves as a list of sentences.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.data.records import ManifestRecord

MANIFEST_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "text", "*.parquet")
SHARD_SUFFIX = re.compile(r"[-_]?\d+(-of-\d+.*)?\.parquet$")

LineReader = Callable[[Path], Iterator[str]]


def find_manifests(path: StrPath) -> list[Path]:
    """The file at `path`, or a folder's one manifest, or the shards of its one split."""
    root = Path(path).expanduser()
    if not root.is_dir():
        return [root]
    in_subfolders = [f"*/{name}" for name in MANIFEST_NAMES]
    for pattern in (*MANIFEST_NAMES, *in_subfolders):
        files = sorted(file for file in root.glob(pattern) if file.is_file())
        splits = sorted({SHARD_SUFFIX.sub("", str(file)) for file in files})
        if len(splits) > 1:
            raise InputError(
                f"{path} holds both {splits[0]} and {splits[1]}; "
                "name one file, or a folder with one split"
            )
        if files:
            return files
    raise InputError(f"the folder {path} has no metadata.csv, Parquet files or Kaldi text")


def is_kaldi_text(file: Path) -> bool:
    """Whether `file` is the `text` of one of Kaldi's data folders."""
    if file.name != "text":
        return False
    return file.with_name("wav.scp").exists() or file.with_name("utt2spk").exists()


def read_kaldi_records(text_file: Path, read_lines: LineReader) -> Iterator[ManifestRecord]:
    """Yield the utterances in Kaldi's `text`, whose audio is in `wav.scp` and `segments`."""

    @cache
    def read_table(name: str) -> dict[str, str]:
        file = text_file.with_name(name)
        if not file.exists():
            return {}
        return {key: value for _, key, value in _parse_kaldi_lines(read_lines(file))}

    def find_audio(utterance_id: str) -> dict[str, Any] | None:
        # Without a segment, the utterance is the whole recording of the same id.
        segment = read_table("segments").get(utterance_id) or utterance_id
        recording_id, *times = segment.split()
        source = read_table("wav.scp").get(recording_id)
        if not source:
            return None
        if source.endswith("|") or re.search(r"\.ark:\d+$", source):
            raise InputError(f"wav.scp has {source!r:.80}; only paths of audio files are read")
        offset, duration = _parse_segment_times(times, utterance_id)
        return {"path": _resolve_source(source, text_file), "offset": offset, "duration": duration}

    for number, utterance_id, text in _parse_kaldi_lines(read_lines(text_file)):
        fields = {"id": utterance_id, "text": text, "audio": partial(find_audio, utterance_id)}
        yield ManifestRecord(f"{text_file}, line {number}", fields)


def _parse_kaldi_lines(lines: Iterator[str]) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number, its first word, and the rest of it."""
    for number, line in enumerate(lines, 1):
        if parts := line.split(maxsplit=1):
            value = parts[1].strip() if len(parts) > 1 else ""
            yield number, parts[0], value


def _parse_segment_times(times: list[str], utterance_id: str) -> tuple[float, float | None]:
    """A segment's offset and duration. The duration is None if it lasts to the recording's end."""
    if not times:
        return 0.0, None
    try:
        start, end = map(float, times[:2])
    except ValueError:
        raise InputError(f"segments has no start and end for {utterance_id}") from None
    duration = None if end < 0 else end - start
    return start, duration


def is_lhotse_cut(fields: dict[str, Any]) -> bool:
    return "supervisions" in fields or "tracks" in fields


def read_lhotse_cut(cut: dict[str, Any], manifest: Path) -> list[dict[str, Any]]:
    """A row for each supervision of a `cut`."""
    supervisions = cut.get("supervisions")
    if (
        not supervisions
        or not isinstance(supervisions, list)
        or not all(isinstance(supervision, dict) for supervision in supervisions)
    ):
        raise InputError("the cut has no supervisions of its own, and so no text")

    def find_audio(supervision: dict[str, Any]) -> dict[str, Any]:
        try:
            return _find_lhotse_audio(cut, supervision, manifest)
        except (TypeError, LookupError, AttributeError):
            raise InputError("the cut's recording is not as Lhotse writes it") from None

    rows = []
    for supervision in supervisions:
        row_id = cut.get("id") if len(supervisions) == 1 else supervision.get("id")
        audio = partial(find_audio, supervision)
        rows.append({"id": row_id, "text": supervision.get("text"), "audio": audio})
    return rows


def _find_lhotse_audio(
    cut: dict[str, Any], supervision: dict[str, Any], manifest: Path
) -> dict[str, Any]:
    """The file, the span and the channel that a `supervision` covers."""
    recording = cut.get("recording") or {}
    transforms = {transform.get("name") for transform in recording.get("transforms") or ()}
    is_changed = bool(transforms - {"Resample"})

    channel = supervision.get("channel", cut.get("channel", 0))
    has_several_channels = isinstance(channel, list)
    source = _find_source_of_channel(recording, channel[0] if has_several_channels else channel)
    if is_changed or source.get("type") != "file":
        raise InputError("only a cut whose recording is an unchanged audio file can be read")
    return {
        "path": _resolve_source(source["source"], manifest),
        "offset": cut.get("start", 0) + supervision.get("start", 0),
        "duration": supervision.get("duration", cut.get("duration")),
        "channel": None if has_several_channels else source["channels"].index(channel),
    }


def _find_source_of_channel(recording: dict[str, Any], channel: int) -> dict[str, Any]:
    for source in recording.get("sources", ()):
        if channel in source["channels"]:
            return source
    return {}


def _resolve_source(source: str, manifest: Path) -> Path:
    """The path of an audio file, which may start from any folder above the `manifest`."""
    # A recipe's paths start from where it was run, which is above its manifests.
    for folder in (*manifest.absolute().parents, Path()):
        if os.path.isfile(folder / source):
            return folder / source
    return manifest.absolute().parent / source
