"""Where the audio comes from: a model that speaks it, or another system's files."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from audex_jax import TTS, AudexError, Speech, StopReason
from audex_jax.audio.clips import SUFFIXES, Audio, read_audio
from audex_jax.audio.writing import encode_audio
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, read_bytes
from audex_jax.data.manifests import Sentence
from audex_jax.data.voices import Voice, is_name, load_voice
from audex_jax.options.schema import SCALARS, VOICE_OPTIONS, Options
from audex_jax.synthesis.cloning import several
from audex_jax.synthesis.takes import flags_of
from eval.journal import digest

# Rounding depends on how a batch is filled. So work goes in fixed groups, and a resumed run
# repeats an unfinished group whole: it then batches exactly as an uninterrupted run did.
GROUP_SIZE = 256


@dataclass(frozen=True)
class Item:
    """One sentence under one setting and seed."""

    sentence: Sentence
    settings: Options
    path: str  # of its WAV, within the results folder


Recording = tuple[Item, bytes, dict[str, Any]]  # the WAV, and the facts about it


class System(Protocol):
    def description(self) -> dict[str, Any]:
        """What a result records of the system. A folder is resumed only if this is unchanged."""

    def prepare(self) -> None:
        """Fail now on whatever would fail later."""

    def reference(self, sentence: Sentence) -> Audio | None: ...

    def record(self, items: Sequence[Item], missing: set[str]) -> Iterator[Recording]: ...


def _facts(samples: np.ndarray, rate: int, flags: Sequence[str], **more: Any) -> dict[str, Any]:
    return {"seconds": len(samples) / rate, "flags": list(flags), **more}


class Model:
    def __init__(
        self, tts: TTS, sentences: Sequence[Sentence], options: Options, batch_size: int | None
    ) -> None:
        self._tts, self._sentences, self._batch_size = tts, sentences, batch_size
        # Numeric options arrive with each item, a preset's included.
        self._options = {
            k: v for k, v in options.items() if k not in (*SCALARS, "preset") and v is not None
        }
        self._voices: dict[str, Voice] = {}
        if cloned := next((sentence for sentence in sentences if sentence.ref_audio), None):
            try:
                tts.settings(ref_audio=cloned.ref_audio)
            except InputError as error:
                raise InputError(
                    f"{cloned.origin}: {error}; --no-refs leaves the clips out"
                ) from None

    def description(self) -> dict[str, Any]:
        tts, options = self._tts, self._options
        voice = {
            name: _content(name, options[name])
            for name in (*VOICE_OPTIONS, "noise")
            if name in options
        }
        return {
            "name": tts.name,
            "family": tts.family,
            "revision": tts.revision,
            "dtype": tts.dtype,
            "fingerprint": tts.fingerprint(options.get("hooks")),
            "voice": voice or None,
        }

    def prepare(self) -> None:
        if any(name in self._options for name in VOICE_OPTIONS):
            self._tts.request("Any text.", **self._options)  # checks the voice
        for sentence in self._sentences:
            if sentence.ref_audio:
                try:
                    voice = self._tts.voice(sentence.ref_audio, sentence.ref_text)
                except InputError as error:
                    raise InputError(f"{sentence.origin}: {error}") from None
                self._voices[sentence.id] = voice

    def reference(self, sentence: Sentence) -> Audio | None:
        return sentence.ref_audio or several(self._options.get("ref_audio"))[0]

    def record(self, items: Sequence[Item], missing: set[str]) -> Iterator[Recording]:
        for start in range(0, len(items), GROUP_SIZE):
            group = items[start : start + GROUP_SIZE]
            if missing.isdisjoint(item.path for item in group):
                continue
            requests = map(self._request, group)
            outcomes = self._tts.speak_as_completed(requests, batch_size=self._batch_size)
            for index, outcome in outcomes:
                if group[index].path in missing:
                    yield group[index], *self._stored(outcome)

    def _request(self, item: Item) -> Options:
        request = self._options | item.settings | {"text": item.sentence.text}
        if voice := self._voices.get(item.sentence.id):
            request |= {name: None for name in VOICE_OPTIONS if name != "instruction"}
            request["speaker"] = voice
        return request

    def _stored(self, outcome: Speech | AudexError) -> tuple[bytes, dict[str, Any]]:
        rate = self._tts.sample_rate
        if isinstance(outcome, AudexError):
            nothing = np.zeros(0, np.float32)
            facts = _facts(nothing, rate, ["failed", "silent"], error=str(outcome))
            return encode_audio(nothing, rate), facts
        facts = _facts(outcome.audio, rate, outcome.flags, stop_reason=outcome.stop_reason)
        facts["takes"] = list(map(asdict, outcome.takes))
        return encode_audio(outcome.audio, rate), facts | {"timing": asdict(outcome.timing)}


def _content(name: str, value: Any) -> str:
    """A digest of what an option holds, wherever it is stored."""

    def held(item: Any) -> Any:
        if name == "ref_audio":
            return content_digest(read_audio(item))
        if name == "speaker" and not is_name(item):
            voice = item if isinstance(item, Voice) else load_voice(item)
            return content_digest((voice.frames, voice.embeddings)), voice.text, voice.words
        return item.tolist() if hasattr(item, "tolist") else item

    return digest(repr(list(map(held, several(value)))).encode())


class AudioFolder:
    """A file named `ID.wav` for each sentence, as seed-tts-eval expects."""

    def __init__(self, folder: StrPath, sentences: Sequence[Sentence]) -> None:
        self._folder = Path(folder).expanduser()
        if not self._folder.is_dir():
            raise InputError(f"there is no folder {folder}")
        files = sorted(self._folder.iterdir())  # of two with one id, the later suffix wins
        found = (file for kind in SUFFIXES for file in files if file.suffix.lower() == kind)
        self._files = {file.stem: file for file in found}
        for sentence in sentences:
            if sentence.id not in self._files:
                raise InputError(f"{sentence.origin}: there is no {sentence.id}.wav in {folder}")
        self._files = {sentence.id: self._files[sentence.id] for sentence in sentences}

    def description(self) -> dict[str, Any]:
        contents = "".join(digest(read_bytes(file)) for file in self._files.values())
        name = f"audio in {self._folder.resolve().name}"
        return {"name": name, "revision": None, "fingerprint": digest(contents.encode())}

    def prepare(self) -> None:
        for file in self._files.values():
            read_audio(file)

    def reference(self, sentence: Sentence) -> Audio | None:
        return sentence.ref_audio

    def record(self, items: Sequence[Item], missing: set[str]) -> Iterator[Recording]:
        for item in items:
            if item.path in missing:
                samples, rate = read_audio(file := self._files[item.sentence.id])
                is_wav = file.suffix.lower() == ".wav"
                wav = read_bytes(file) if is_wav else encode_audio(samples, rate)
                flags = flags_of(samples, rate, item.sentence.text, StopReason.EOS)
                yield item, wav, _facts(samples, rate, flags)
