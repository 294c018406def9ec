"""The layouts that speech corpora come in: Hugging Face's folders, Kaldi's, and Lhotse's cuts."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.data.columns import ManifestRecord

MANIFESTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "text", "*.parquet")


def files_in(path: StrPath) -> list[Path]:
    """The file itself, or a folder's one manifest, or the shards of its one split."""
    if not (top := Path(path).expanduser()).is_dir():
        return [top]
    for pattern in (f"{within}{name}" for within in ("", "*/") for name in MANIFESTS):
        files = sorted(file for file in top.glob(pattern) if file.is_file())
        splits = {re.sub(r"[-_]?\d+(-of-\d+.*)?\.parquet$", "", str(own)) for own in files}
        if len(splits) > 1:
            first, second, *_ = sorted(splits)
            raise InputError(
                f"{path} holds both {first} and {second}; name one file, or a folder with one split"
            )
        if files:
            return files
    raise InputError(f"the folder {path} has no metadata.csv, Parquet files or Kaldi text")


def is_kaldi_text(file: Path) -> bool:
    return file.name == "text" and any(file.with_name(n).exists() for n in ("wav.scp", "utt2spk"))


def kaldi_records(
    text: Path, lines_of: Callable[[Path], Iterator[str]]
) -> Iterator[ManifestRecord]:
    def pairs(file: Path) -> Iterator[tuple[int, str, str]]:
        for number, line in enumerate(lines_of(file), 1):
            if parts := line.split(maxsplit=1):
                yield number, parts[0], "".join(parts[1:]).strip()

    @cache
    def table(name: str) -> dict[str, str]:
        file = text.with_name(name)
        return {key: value for _, key, value in pairs(file)} if file.exists() else {}

    def audio(key: str) -> Any:
        recording, *times = table("segments").get(key, key).split() or [key]
        if not (source := table("wav.scp").get(recording)):
            return None
        if source.endswith("|") or re.search(r"\.ark:\d+$", source):
            raise InputError(f"wav.scp has {source!r:.80}; only paths of audio files are read")
        try:
            start, end = map(float, times[:2]) if times else (0.0, -1.0)
        except ValueError:
            raise InputError(f"segments has no start and end for {key}") from None
        return _clip(source, text, start, None if end < 0 else end - start)

    for number, key, words in pairs(text):
        fields = {"id": key, "text": words, "audio": lambda key=key: audio(key)}
        yield ManifestRecord(f"{text}, line {number}", fields)


def lhotse_rows(cut: dict[str, Any], file: Path) -> Iterator[dict[str, Any]]:
    """One for each supervision."""

    def audio(said: dict[str, Any]) -> Any:
        recording, channel = cut.get("recording") or {}, said.get("channel", cut.get("channel", 0))
        changes = {own.get("name") for own in recording.get("transforms") or ()} - {"Resample"}
        first = channel[0] if isinstance(channel, list) else channel
        source: Any = next(
            (own for own in recording.get("sources", ()) if first in own["channels"]), {}
        )
        if changes or source.get("type") != "file":
            raise InputError("only a cut whose recording is an unchanged audio file can be read")
        start = cut.get("start", 0) + said.get("start", 0)
        clip = _clip(source["source"], file, start, said.get("duration", cut.get("duration")))
        return clip | {
            "channel": None if isinstance(channel, list) else source["channels"].index(first)
        }

    def checked(said: dict[str, Any]) -> Any:
        try:
            return audio(said)
        except (TypeError, LookupError, AttributeError):
            raise InputError("the cut's recording is not as Lhotse writes it") from None

    supervisions = cut.get("supervisions")
    if not (
        supervisions
        and isinstance(supervisions, list)
        and all(isinstance(own, dict) for own in supervisions)
    ):
        raise InputError("the cut has no supervisions of its own, and so no text")
    for said in supervisions:
        name = (cut if len(supervisions) == 1 else said).get("id")
        yield {"id": name, "text": said.get("text"), "audio": lambda said=said: checked(said)}


def _clip(source: str, manifest: Path, offset: float, duration: float | None) -> dict[str, Any]:
    """A recipe's paths start from where it was run, which is above its manifests."""
    places = [own / source for own in (*manifest.absolute().parents, Path())]
    path = next(filter(os.path.isfile, places), places[0])
    return {"path": path, "offset": offset, "duration": duration}
