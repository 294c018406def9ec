"""One of our own models, as a system to evaluate."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from audex_jax import TTS, AudexError, Failed, Finished, GenerationError, Speech
from audex_jax.audio.clips import Audio, read_audio
from audex_jax.audio.writing import encode_audio
from audex_jax.checkpoint.saving.adapters import lora_in
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import DeviceMemoryError, InputError, located
from audex_jax.common.hosts import spans_hosts
from audex_jax.common.provenance import Provenance
from audex_jax.common.text_files import read_json
from audex_jax.data.manifests import Sentence
from audex_jax.data.voices import Voice, is_name, load_voice
from audex_jax.metrics import ERROR_RATES, direction_of
from audex_jax.options.presets import Preset, without_preset
from audex_jax.options.schema import SCALARS, VOICE_OPTIONS, Options, extra_args_of
from audex_jax.synthesis.cloning import several
from eval.generation.effects import missing_condition
from eval.generation.systems import Item, Recording, System
from eval.names import digest
from eval.records import SystemInfo
from eval.scoring.judges import Judge, provenance_of
from eval.storage.journal import StoredClip

HELD_REQUESTS = 1024  # enough to keep the widest batch full
CONDITIONS = (*VOICE_OPTIONS, "noise", "negative_prompt", "state")
NOT_FOR_A_FILE = ("hooks", "state", "noise", "previous_takes")


class EngineSystem(System):
    def __init__(
        self,
        tts: TTS,
        options: Options,
        language: str,
        batch_size: int | None = None,
        judge: Judge | None = None,
        swept: Sequence[str] = (),
    ) -> None:
        """`judge` picks among takes. `swept` says which of `model` and `adapter` a cell chose."""
        super().__init__(without_preset(options))
        self.tts, self._batch_size, self._judge, self._swept = tts, batch_size, judge, swept
        self.guidance, self.spans_hosts = tts.guidance, spans_hosts(tts.mesh)
        self.extra_args = list(extra_args_of(options.get("hooks")))
        select = self.options.get("select", "cer")
        self._selectors = dict(select) if isinstance(select, Mapping) else {select: 1}
        # Numeric options arrive with each item.
        self._shared = {name: value for name, value in self.options.items() if name not in SCALARS}
        self._shared |= {"judge": judge and judge.transcribe_one, "language": language}
        self._shared["logprobs"] = tts.score_name == "log_probability"
        self._fixed_voices: Sequence[Voice] = ()
        self._sentence_voices: dict[str, Voice] = {}

    @cached_property
    def _provenance(self) -> Provenance:
        return self.tts.provenance(self.options.get("hooks"))

    @cached_property
    def info(self) -> SystemInfo:
        tts, options = self.tts, self.options
        voice = {name: _content(name, options[name]) for name in CONDITIONS if name in options}
        fingerprint = self._provenance.fingerprint
        return SystemInfo(tts.name, tts.family, tts.revision, tts.dtype, fingerprint, voice or None)

    @property
    def fingerprints(self) -> list[str]:
        """That of `info`, and then any under which earlier releases stored its work."""
        return [str(self.info.fingerprint), *self.tts.fingerprints(self.options.get("hooks"))]

    def provenance(self, settings: Options) -> Provenance:
        revisions = dict(self._provenance.revisions)
        for selector in self._selectors if settings["best_of"] > 1 else ():
            revisions |= self._provenance_of(selector).revisions
        return replace(self._provenance, revisions=revisions)

    def other_inputs(self, settings: Options) -> list[Any]:
        inputs = []
        if isinstance(words := self.options.get("ref_words"), str | os.PathLike):
            inputs.append(read_json(words))
        for selector, weight in self._selectors.items() if settings["best_of"] > 1 else ():
            provenance = self._provenance_of(selector)
            inputs.append((provenance.name, provenance.fingerprint, weight))
        return inputs

    def _provenance_of(self, selector: Any) -> Provenance:
        if callable(selector):
            return provenance_of(selector)
        if self._judge and direction_of(str(selector))[0] in ERROR_RATES:
            return replace(self._judge.provenance, name=selector)
        return replace(self._provenance, name=selector)

    def settings(self, numbers: Options) -> Options:
        return self.tts.settings(**self.options | numbers)

    def why_unused(self, option: str, settings: Options) -> str | None:
        hooks = self.options.get("hooks")
        if hooks and (hooks.settings or hooks.guidance):  # which may switch anything on
            return None
        condition = missing_condition(option, settings, self.guidance)
        return condition and f"it needs {condition}"

    def prepare(self, sentences: Sequence[Sentence]) -> None:
        if any(name in self.options for name in (*VOICE_OPTIONS, "select")):
            request = self.tts.request("Any text.", **self.options | self._shared)  # checks them
            self._fixed_voices = request.given.voices
        for sentence in sentences:
            if not sentence.ref_audio:
                continue
            try:
                self.tts.settings(ref_audio=sentence.ref_audio)
            except InputError as error:
                raise InputError(
                    f"{sentence.origin}: {error}; --no-refs leaves the clips out"
                ) from None
            with located(sentence.origin):
                voice = self.tts.voice(sentence.ref_audio, sentence.ref_text)
            self._sentence_voices[sentence.id] = voice

    def preset(self) -> Preset:
        tts, options = self.tts, self.options
        held: Options = {
            name: options[name] for name in ("instruction", "negative_prompt") if name in options
        }
        if is_name(options.get("speaker")):
            held["speaker"] = str(options["speaker"])
        elif self._fixed_voices:
            held["speaker"] = [voice.to_dict() for voice in self._fixed_voices]
        if "speaker_embedding" in options:
            held["speaker_embedding"] = np.asarray(options["speaker_embedding"], float).tolist()
        needs = [name for name in NOT_FOR_A_FILE if name in options]
        if any(map(callable, self._selectors)):
            needs.append("select")
        elif "select" in options:
            held["select"] = options["select"]

        preset = Preset(held, needs=needs)
        is_adapted = tts.base_adapter or lora_in(tts.params["lm"])
        if tts.adapter:
            preset = replace(preset, adapter=str(tts.adapter), adapter_digest=tts.adapter_digest)
        elif "adapter" in self._swept and not is_adapted:
            preset = replace(preset, adapter=False)
        if "model" in self._swept or (is_adapted and not tts.adapter):
            preset = replace(preset, weights=tts.fingerprint())
        return preset

    def reference(self, sentence: Sentence) -> Audio | None:
        return super().reference(sentence) or self._decoded_speaker

    @cached_property
    def _decoded_speaker(self) -> Audio | None:
        if not self._fixed_voices or not self._fixed_voices[0].frames.size:
            return None
        return self.tts.decode(self._fixed_voices[0].frames), self.tts.sample_rate

    def record(self, items: Sequence[Item]) -> Iterator[Recording]:
        """Speak the items. New requests join as others end, so the batch drains only once."""
        engine, remaining = self.tts.engine(self._batch_size), iter(items)
        submitted: dict[int, Item] = {}
        unspoken: DeviceMemoryError | None = None
        while True:
            while len(engine) < HELD_REQUESTS and (item := next(remaining, None)):
                try:
                    request = self.tts.request(**self.request(item.sentence, item.settings))
                    submitted[engine.add(request)] = item
                except (InputError, GenerationError) as error:
                    yield self._failure(item, error)
            if engine.is_idle:
                break
            for event in engine.step():
                match event:
                    case Finished(request_id, speech):
                        yield _recording(submitted.pop(request_id), speech)
                    case Failed(_, DeviceMemoryError() as failure):
                        unspoken = failure  # it is no fault of the model's, so it is not scored
                    case Failed(request_id, AudexError() as fault):
                        yield self._failure(submitted.pop(request_id), fault)
                    case Failed(_, unexpected):
                        raise unexpected
        if unspoken:
            raise unspoken

    def request(self, sentence: Sentence, settings: Options) -> Options:
        """The arguments of `speak`."""
        request = self._shared | settings | {"text": sentence.text}
        if voice := self._sentence_voices.get(sentence.id):
            request |= {name: None for name in VOICE_OPTIONS if name != "instruction"}
            request["speaker"] = voice
        return request

    def _failure(self, item: Item, error: AudexError) -> Recording:
        wav = encode_audio(np.zeros(0, np.float32), self.tts.sample_rate)
        return item, wav, StoredClip(seconds=0.0, flags=["failed", "silent"], error=str(error))


def _recording(item: Item, speech: Speech) -> Recording:
    clip = StoredClip(
        seconds=speech.seconds,
        flags=list(speech.flags),
        stop_reason=speech.stop_reason,
        takes=list(map(asdict, speech.takes)),
        logprob=None if speech.logprobs is None else float(speech.logprobs.mean()),
        timing=asdict(speech.timing),
    )
    return item, encode_audio(speech.audio, speech.sample_rate), clip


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
