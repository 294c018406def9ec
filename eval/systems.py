"""Where the audio comes from: a model, a user's function, or another system's files."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from audex_jax import TTS, AudexError, Failed, Finished, GenerationError, Speech, StopReason
from audex_jax.audio.clips import SUFFIXES, Audio, Samples, read_audio
from audex_jax.audio.writing import encode_audio
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import DeviceMemoryError, InputError, located
from audex_jax.common.files import StrPath, read_bytes
from audex_jax.common.functions import name_of
from audex_jax.common.hosts import spans_hosts
from audex_jax.data.manifests import Sentence
from audex_jax.data.voices import Voice, is_name, load_voice
from audex_jax.families.base import Guidance
from audex_jax.metrics import ERROR_RATES, direction_of
from audex_jax.options.schema import SCALARS, VOICE_OPTIONS, Options, extra_args_of
from audex_jax.synthesis.cloning import several
from audex_jax.synthesis.takes import flags_of
from eval.journal import Function, Journal, as_wav, digest
from eval.judges import Judge
from sampling.settings import keywords_of

HELD_REQUESTS = 1024  # enough to keep the widest batch full


@dataclass(frozen=True)
class Item:
    """One sentence under one setting and seed."""

    system: "System"
    sentence: Sentence
    settings: Options
    path: str  # of its WAV, within the results folder


Recording = tuple[Item, bytes, dict[str, Any]]  # the WAV, and the facts about it


class System(ABC):
    guidance: Guidance | None = None
    extra_args: Sequence[str] = ()
    functions: Sequence[Function] = ()  # the user's, which its audio may depend on
    speaks = True  # so two ids with one text have the same audio
    spans_hosts = False

    def __init__(self, options: Options) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """What a result records of the system."""

    @abstractmethod
    def settings(self, numbers: Options) -> Options: ...

    @abstractmethod
    def record(self, items: Sequence[Item]) -> Iterator[Recording]: ...

    def depends_on(self, settings: Options, journal: Journal) -> list[Any]:
        """What decides its audio, besides its description and these settings."""
        return [journal.versions[id(function)] for function in self.functions]

    def prepare(self, sentences: Sequence[Sentence]) -> None:  # noqa: B027
        """Fail now on whatever would fail later."""

    def reference(self, sentence: Sentence) -> Audio | None:
        return sentence.ref_audio or several(self.options.get("ref_audio"))[0]


def _facts(samples: Samples, rate: int, flags: Sequence[str], **more: Any) -> dict[str, Any]:
    return {"seconds": len(samples) / rate, "flags": list(flags), **more}


def _recorded(item: Item, audio: Audio) -> Recording:
    samples, rate = read_audio(audio)
    flags = flags_of(samples, rate, item.sentence.text, StopReason.EOS)
    return item, as_wav(audio), _facts(samples, rate, flags)


class Model(System):
    def __init__(
        self, tts: TTS, options: Options, judge: Judge, language: str, batch_size: int | None
    ) -> None:
        super().__init__(options)
        self.tts, self.guidance, self._judge, self._batch_size = (
            tts,
            tts.guidance,
            judge,
            batch_size,
        )
        self.spans_hosts = spans_hosts(tts.mesh)
        self.extra_args = list(extra_args_of(options.get("hooks")))
        select = self.options.get("select", "cer")
        self._selectors = dict(select) if isinstance(select, dict) else {select: 1}
        self.functions = [own for own in self._selectors if callable(own)]
        # Numeric options arrive with each item, a preset's included.
        self._shared = {k: v for k, v in self.options.items() if k not in (*SCALARS, "preset")}
        self._shared |= {"judge": judge.hear_one, "language": language}
        self._shared["logprobs"] = tts.score_name == "log_probability"
        self._voices: dict[str, Voice] = {}

    @cached_property
    def description(self) -> dict[str, Any]:
        tts, options = self.tts, self.options
        conditions = (*VOICE_OPTIONS, "noise", "negative_prompt", "state")
        voice = {name: _content(name, options[name]) for name in conditions if name in options}
        return {
            "name": tts.name,
            "family": tts.family,
            "revision": tts.revision,
            "dtype": tts.dtype,
            "fingerprint": tts.fingerprint(options.get("hooks")),
            "voice": voice or None,
        }

    def settings(self, numbers: Options) -> Options:
        return self.tts.settings(**self.options | numbers)

    def depends_on(self, settings: Options, journal: Journal) -> list[Any]:
        def version(selector: Any) -> Any:
            if callable(selector):
                return journal.versions[id(selector)]
            is_judged = direction_of(str(selector))[0] in ERROR_RATES
            return selector, is_judged and self._judge.version_in(journal)

        if settings["best_of"] == 1:
            return []
        return [(version(own), weight) for own, weight in self._selectors.items()]

    def prepare(self, sentences: Sequence[Sentence]) -> None:
        if any(name in self.options for name in (*VOICE_OPTIONS, "select")):
            self.tts.request("Any text.", **self.options | self._shared)  # which checks them
        for sentence in (own for own in sentences if own.ref_audio):
            try:
                self.tts.settings(ref_audio=sentence.ref_audio)
            except InputError as error:
                raise InputError(
                    f"{sentence.origin}: {error}; --no-refs leaves the clips out"
                ) from None
            with located(sentence.origin):
                assert sentence.ref_audio
                self._voices[sentence.id] = self.tts.voice(sentence.ref_audio, sentence.ref_text)

    def reference(self, sentence: Sentence) -> Audio | None:
        return super().reference(sentence) or self._decoded_speaker

    @cached_property
    def _decoded_speaker(self) -> Audio | None:
        speaker = several(self.options.get("speaker"))[0]
        if speaker is None or is_name(speaker):
            return None
        frames = (speaker if isinstance(speaker, Voice) else load_voice(speaker)).frames
        return (self.tts.decode(frames), self.tts.sample_rate) if frames.size else None

    def record(self, items: Sequence[Item]) -> Iterator[Recording]:
        """New requests join as others end, so the batch drains only once."""
        engine, remaining = self.tts.engine(self._batch_size), iter(items)
        submitted: dict[int, Item] = {}
        unspoken: DeviceMemoryError | None = None
        while True:
            while len(engine) < HELD_REQUESTS and (item := next(remaining, None)):
                try:
                    submitted[engine.add(self.tts.request(**self.request(item)))] = item
                except (InputError, GenerationError) as error:
                    yield item, *self._stored(error)
            if engine.is_idle:
                break
            for event in engine.step():
                match event:
                    case Finished(request_id, speech):
                        yield submitted.pop(request_id), *self._stored(speech)
                    case Failed(_, DeviceMemoryError() as failure):
                        unspoken = failure  # it is no fault of the model's, so it is not scored
                    case Failed(request_id, AudexError() as fault):
                        yield submitted.pop(request_id), *self._stored(fault)
                    case Failed(_, unexpected):
                        raise unexpected
        if unspoken:
            raise unspoken

    def request(self, item: Item) -> Options:
        request = self._shared | item.settings | {"text": item.sentence.text}
        if voice := self._voices.get(item.sentence.id):
            request |= {name: None for name in VOICE_OPTIONS if name != "instruction"}
            request["speaker"] = voice
        return request

    def _stored(self, outcome: Speech | AudexError) -> tuple[bytes, dict[str, Any]]:
        rate = self.tts.sample_rate
        if isinstance(outcome, AudexError):
            nothing = np.zeros(0, np.float32)
            facts = _facts(nothing, rate, ["failed", "silent"], error=str(outcome))
            return encode_audio(nothing, rate), facts
        facts = _facts(outcome.audio, rate, outcome.flags, stop_reason=outcome.stop_reason)
        facts["takes"] = list(map(asdict, outcome.takes))
        if outcome.logprobs is not None:
            facts["logprob"] = float(outcome.logprobs.mean())
        return encode_audio(outcome.audio, rate), facts | {"timing": asdict(outcome.timing)}


def _content(name: str, value: Any) -> str:
    """A digest of what an option holds, wherever it is stored."""

    def held(item: Any) -> Any:
        if name == "ref_audio":
            return content_digest(read_audio(item))
        if name == "previous_takes" and isinstance(item, Mapping):
            heard = read_audio(item["audio"]) if "audio" in item else np.asarray(item.get("frames"))
            return content_digest(heard), item.get("text")
        if isinstance(item, Speech):
            return content_digest(item.frames), item.text
        if name in ("speaker", "previous_takes") and not is_name(item):
            voice = item if isinstance(item, Voice) else load_voice(item)
            return content_digest((voice.frames, voice.embeddings)), voice.text, voice.words
        if name == "state":
            return content_digest(item.cache)
        return item.tolist() if hasattr(item, "tolist") else item

    return digest(repr(list(map(held, several(value)))).encode())


class FunctionSystem(System):
    """From a text to audio. It is given the options, `seed` among them, that it has names for."""

    def __init__(self, function: Function, options: Options) -> None:
        super().__init__(keywords_of(function, options))
        self._function, self.functions = function, [function]
        self.extra_args = [
            name for name in inspect.signature(function).parameters if name not in SCALARS
        ][1:]

    @property
    def description(self) -> dict[str, Any]:
        return {"name": name_of(self._function), "revision": None}

    def settings(self, numbers: Options) -> Options:
        own = {k: v for k, v in self.options.items() if isinstance(v, int | float)}
        given = keywords_of(self._function, numbers)
        return own | {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}

    def depends_on(self, settings: Options, journal: Journal) -> list[Any]:
        others = {k: _content(k, v) for k, v in self.options.items() if k not in settings}
        return [*super().depends_on(settings, journal), others]

    def record(self, items: Sequence[Item]) -> Iterator[Recording]:
        for item in items:
            row, offered = item.sentence, self.options | item.settings
            if row.ref_audio:
                offered |= {"ref_audio": row.ref_audio, "ref_text": row.ref_text}
            audio = self._function(row.text, **keywords_of(self._function, offered))
            with located(f"what {name_of(self._function)} returned for {row.origin}"):
                is_speech = isinstance(audio, Speech)
                recording = _recorded(
                    item, (audio.audio, audio.sample_rate) if is_speech else audio
                )
            yield recording


class AudioFolder(System):
    """A file named `ID.wav` for each sentence, as seed-tts-eval expects."""

    speaks = False

    def __init__(self, folder: StrPath, sentences: Sequence[Sentence]) -> None:
        super().__init__({})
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

    @cached_property
    def description(self) -> dict[str, Any]:
        contents = "".join(digest(read_bytes(file)) for file in self._files.values())
        name = f"audio in {self._folder.resolve().name}"
        return {"name": name, "revision": None, "fingerprint": digest(contents.encode())}

    def settings(self, numbers: Options) -> Options:
        return {}

    def prepare(self, sentences: Sequence[Sentence]) -> None:
        for file in self._files.values():
            read_audio(file)

    def check_unchanged(self, items: Sequence[Item], journal: Journal) -> None:
        for item in items:
            kept, file = journal.get("audio", item.path), self._files[item.sentence.id]
            if kept and kept["digest"] != digest(as_wav(file)):
                raise InputError(
                    f"{journal.folder} holds results from a different model: {file} has changed; "
                    "choose another folder"
                )

    def record(self, items: Sequence[Item]) -> Iterator[Recording]:
        return (_recorded(item, self._files[item.sentence.id]) for item in items)
