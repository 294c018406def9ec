"""A source of audio, and the two kinds that are not ours: a function, and a folder of files."""

import inspect
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from audex_jax import Speech, StopReason
from audex_jax.audio.clips import SUFFIXES, Audio, read_audio
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath, read_bytes
from audex_jax.common.functions import Function, name_of, revision_of
from audex_jax.common.provenance import Provenance
from audex_jax.data.manifests import Sentence
from audex_jax.families.base import Guidance
from audex_jax.options.presets import Preset
from audex_jax.options.schema import SCALARS, Options
from audex_jax.synthesis.cloning import several
from audex_jax.synthesis.takes import flags_of
from eval.names import digest
from eval.records import SystemInfo
from eval.scoring.judges import provenance_of
from eval.storage.journal import Journal, StoredClip, as_wav
from sampling.settings import keywords_of


@dataclass(frozen=True, eq=False)
class Item:
    """One sentence to speak, under one setting and seed."""

    system: "System"
    sentence: Sentence
    settings: Options  # with the sentence's seed
    provenance: Provenance
    path: str  # of its WAV, within the results folder


Recording = tuple[Item, bytes, StoredClip]  # the bytes are a WAV file


class System(ABC):
    guidance: Guidance | None = None
    extra_args: Sequence[str] = ()
    spans_hosts = False

    def __init__(self, options: Options) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}

    @property
    def unguided(self) -> float | None:
        return self.guidance.unguided if self.guidance else None

    @property
    @abstractmethod
    def info(self) -> SystemInfo: ...

    @abstractmethod
    def provenance(self, settings: Options) -> Provenance: ...

    @abstractmethod
    def record(self, items: Sequence[Item]) -> Iterator[Recording]: ...

    def settings(self, numbers: Options) -> Options:
        """Every numeric option as it would speak with it, given these `numbers`."""
        return {}

    def why_unused(self, option: str, settings: Options) -> str | None:
        """Why the option would change nothing under these settings, if that is so."""
        return None

    def other_inputs(self, settings: Options) -> list[Any]:
        """What decides its audio, besides its `info`, its provenance and these settings."""
        return []

    def prepare(self, sentences: Sequence[Sentence]) -> None:  # noqa: B027
        """Fail now on whatever would fail later."""

    def preset(self) -> Preset | None:
        """What a preset must hold besides the settings, if there can be one."""
        return None

    def reference(self, sentence: Sentence) -> Audio | None:
        """A clip of the voice that the sentence should have."""
        return sentence.ref_audio or several(self.options.get("ref_audio"))[0]


def _recording_of(item: Item, audio: Audio) -> Recording:
    samples, rate = read_audio(audio)
    flags = flags_of(samples, rate, item.sentence.text, StopReason.EOS)
    return item, as_wav(audio), StoredClip(seconds=len(samples) / rate, flags=list(flags))


class FunctionSystem(System):
    """From a text to audio. It is given the options, `seed` among them, that it has names for."""

    def __init__(self, function: Function, options: Options) -> None:
        super().__init__(keywords_of(function, options))
        self._function, self._provenance = function, provenance_of(function)
        _text, *parameters = inspect.signature(function).parameters
        self.extra_args = [name for name in parameters if name not in SCALARS]

    @property
    def info(self) -> SystemInfo:
        return SystemInfo(name_of(self._function))

    def provenance(self, settings: Options) -> Provenance:
        provenance = self._provenance
        objects = {
            f"{provenance.name} with its {name}": revision_of(self.options[name])
            for name, content in self._option_contents.items()
            if content is None
        }
        return replace(provenance, revisions=provenance.revisions | objects)

    def settings(self, numbers: Options) -> Options:
        fixed = {k: v for k, v in self.options.items() if isinstance(v, int | float)}
        swept = keywords_of(self._function, numbers)
        return fixed | {k: v.item() if isinstance(v, np.generic) else v for k, v in swept.items()}

    def why_unused(self, option: str, settings: Options) -> str | None:
        is_taken = keywords_of(self._function, {option: None})
        return None if is_taken else f"{self.info.name} has no such parameter"

    def other_inputs(self, settings: Options) -> list[Any]:
        return [self._option_contents]

    @cached_property
    def _option_contents(self) -> dict[str, str | None]:
        return {name: _plain_content(name, value) for name, value in self.options.items()}

    def record(self, items: Sequence[Item]) -> Iterator[Recording]:
        for item in items:
            sentence, offered = item.sentence, self.options | item.settings
            if sentence.ref_audio:
                offered |= {"ref_audio": sentence.ref_audio, "ref_text": sentence.ref_text}
            audio = self._function(sentence.text, **keywords_of(self._function, offered))
            if isinstance(audio, Speech):
                audio = (audio.audio, audio.sample_rate)
            with located(f"what {self.info.name} returned for {sentence.origin}"):
                recording = _recording_of(item, audio)
            yield recording


def _plain_content(name: str, value: Any) -> str | None:
    """An option's value as text, or None for an object, whose content cannot be known."""

    def as_text(item: Any) -> str:
        return content_digest(item) if hasattr(item, "dtype") else os.fspath(item)

    if name == "ref_audio":
        return content_digest([read_audio(clip) for clip in several(value)])
    try:
        return json.dumps(value, default=as_text)
    except (TypeError, ValueError):
        return None


class AudioFolder(System):
    """A file named `ID.wav` for each sentence, as seed-tts-eval expects."""

    def __init__(self, folder: StrPath, sentences: Sequence[Sentence]) -> None:
        super().__init__({})
        self._folder = Path(folder).expanduser()
        if not self._folder.is_dir():
            raise InputError(f"there is no folder {folder}")
        files = sorted(self._folder.iterdir())  # of two with one id, the later suffix wins
        found = (file for kind in SUFFIXES for file in files if file.suffix.lower() == kind)
        by_id = {file.stem: file for file in found}
        for sentence in sentences:
            if sentence.id not in by_id:
                raise InputError(f"{sentence.origin}: there is no {sentence.id}.wav in {folder}")
        self._files = {sentence.id: by_id[sentence.id] for sentence in sentences}

    @cached_property
    def info(self) -> SystemInfo:
        contents = "".join(digest(read_bytes(file)) for file in self._files.values())
        name = f"audio in {self._folder.resolve().name}"
        return SystemInfo(name, fingerprint=digest(contents.encode()))

    def provenance(self, settings: Options) -> Provenance:
        return Provenance(name=self.info.name)

    def prepare(self, sentences: Sequence[Sentence]) -> None:
        for file in self._files.values():
            read_audio(file)

    def check_unchanged(self, items: Sequence[Item], journal: Journal) -> None:
        for item in items:
            stored, file = journal.clips.get(item.path), self._files[item.sentence.id]
            if stored and stored.digest != digest(as_wav(file)):
                raise InputError(
                    f"{journal.folder} holds results from a different model: {file} has changed; "
                    "choose another folder"
                )

    def record(self, items: Sequence[Item]) -> Iterator[Recording]:
        return (_recording_of(item, self._files[item.sentence.id]) for item in items)
