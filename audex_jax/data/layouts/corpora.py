"""Folders in which each clip's transcript is a file of its own, as in LibriTTS and VCTK."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from more_itertools import first_true

from audex_jax.common.errors import InputError
from audex_jax.common.files import reading
from audex_jax.data.columns import is_audio_path
from audex_jax.data.fields import find_audio_named
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

LIBRITTS_TEXTS = "**/*.normalized.txt"
VCTK_TEXTS = "txt/*/*.txt"
# Release 0.92 has two microphones, and the first has all the speakers.
VCTK_CLIPS = (
    "wav48_silence_trimmed/{speaker}/{id}_mic1",
    "wav48/{speaker}/{id}",
    "wav/{speaker}/{id}",
)
TRANSCRIPT_SUFFIXES = (".txt", ".lab")


def read_libritts(source: Source) -> Iterator[ManifestRecord]:
    transcripts = _find_files(source.path, LIBRITTS_TEXTS)
    # A split has a folder for each speaker, and in that one for each chapter.
    parents = (file.parent.parent.parent for file in transcripts)
    splits = sorted({str(split) for split in parents if source.path in split.parents})
    if len(splits) > 1:
        raise InputError(f"{source.path} holds several splits; name one of {', '.join(splits)}")
    for transcript in transcripts:
        row_id = transcript.name.removesuffix(".normalized.txt")
        yield _make_record(source, transcript, row_id, [transcript.with_name(row_id)])


def read_vctk(source: Source) -> Iterator[ManifestRecord]:
    for transcript in _find_files(source.path, VCTK_TEXTS):
        row_id = transcript.stem
        names = [name.format(speaker=transcript.parent.name, id=row_id) for name in VCTK_CLIPS]
        yield _make_record(source, transcript, row_id, [source.path / name for name in names])


def read_clips(source: Source) -> Iterator[ManifestRecord]:
    """Yield a record for each audio file in a folder, whose transcript must lie beside it."""
    clips = [file for file in _find_files(source.path, "**/*") if is_audio_path(file.name)]
    transcripts = {
        clip: first_true(map(clip.with_suffix, TRANSCRIPT_SUFFIXES), pred=Path.is_file)
        for clip in clips
    }
    if not any(transcripts.values()):
        raise InputError(
            f"the folder {source.path} has no metadata.csv, no shards, and no clips with their "
            "transcripts beside them; name its manifest"
        )
    for clip, transcript in transcripts.items():
        if transcript is None:
            yield ManifestRecord(str(clip), {}, fault="there is no .txt or .lab file beside it")
        else:
            yield _make_record(source, transcript, clip.stem, [clip])


def _find_files(folder: Path, pattern: str) -> list[Path]:
    """The files that match, in order, without the hidden ones that macOS leaves in archives."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _make_record(
    source: Source, transcript: Path, row_id: str, clips: Iterable[Path]
) -> ManifestRecord:
    """The record of one transcript, with the first of `clips` that exists under any suffix."""
    with reading(transcript):
        lines = [line.strip() for line in source.other(transcript).lines.all if line.strip()]
    fields = {"id": row_id, "text": " ".join(lines)}
    if file := find_audio_named(clips):
        fields["audio"] = str(file.relative_to(source.path))
    return ManifestRecord(str(transcript), fields)
