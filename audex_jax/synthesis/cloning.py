"""From the options that name a voice to the voice itself."""

import os
import threading
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from cachetools import LRUCache, cachedmethod

from audex_jax.audio.clips import read_clip
from audex_jax.audio.frames import checked_frames
from audex_jax.common.caching import content_digest, size_in_bytes
from audex_jax.common.errors import InputError
from audex_jax.common.text_files import read_json
from audex_jax.data.voices import Voice, is_name, load_voice
from audex_jax.families.abilities import SupportsBuiltInVoices, SupportsCloning, require
from audex_jax.families.base import Family
from audex_jax.families.inputs import LoadNetwork, Reference
from audex_jax.options.schema import Options
from audex_jax.options.speech import SpeechOptions
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text

VOICE_CACHE_BYTES = 2**26


def as_list(value: Any) -> list[Any]:
    """Return one or several clips, voices or transcripts as a list."""
    if not isinstance(value, list | tuple):
        return [value]
    is_one_clip = any(isinstance(item, Number) for item in value)  # as `(array, sample_rate)`
    return [value] if is_one_clip else list(value)


def _voice_bytes(voices: Sequence[Voice]) -> int:
    return size_in_bytes([(voice.frames, voice.embeddings) for voice in voices])


def _references_key(_: Any, references: Sequence[Reference]) -> tuple[Any, ...]:
    """Identify clips by their samples, so that a file that is edited is a new voice."""
    return tuple(
        (content_digest(clip.samples), clip.rate, clip.text, repr(clip.words), clip.has_embedding)
        for clip in references
    )


class VoiceEncoder:
    """Finds or encodes the voices that a request names, and caches those that it encodes."""

    def __init__(self, family: Family[Any], load_network: LoadNetwork) -> None:
        self._family = family
        self._load_network = load_network
        self._cache: LRUCache[Any, Any] = LRUCache(VOICE_CACHE_BYTES, getsizeof=_voice_bytes)
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def voices_for(self, options: SpeechOptions) -> tuple[Voice, ...]:
        """Return the voices that `speaker`, `ref_audio` or `ref_frames` gives."""
        speaker = self._without_built_in_name(options.speaker)
        sources = {
            "speaker": speaker,
            "ref_audio": options.ref_audio,
            "ref_frames": options.ref_frames,
        }
        names = [name for name, source in sources.items() if source is not None]
        if len(names) > 1:
            raise InputError(f"give only one of {' and '.join(names)}")
        texts = [_transcript(text) for text in as_list(options.ref_text)]
        if any(texts) and options.ref_audio is None and options.ref_frames is None:
            raise InputError("ref_text describes ref_audio, which is missing")
        if options.ref_words is not None and options.ref_audio is None:
            raise InputError("ref_words describes ref_audio, which is missing")

        if options.ref_frames is not None:
            tables = self._within_limit(_as_tables(options.ref_frames))
            return self._from_frames(tables, texts)
        if options.ref_audio is not None:
            clips = self._within_limit(as_list(options.ref_audio))
            has_embedding = options.speaker_embedding is not None
            return self._from_clips(clips, texts, options.ref_words, has_embedding)
        if speaker is not None:
            return tuple(map(self._load_voice, self._within_limit(as_list(speaker))))
        return ()

    def encoded_options(self, options: SpeechOptions) -> Options:
        """Return the options that are set and name a voice, with `Voice`s for clips and files."""
        encoded: Options = {
            "speaker": options.speaker,
            "speaker_embedding": options.speaker_embedding,
            "instruction": options.instruction,
            "previous_takes": options.previous_takes,
        }
        voices = self.voices_for(options)
        is_from_clips = self._without_built_in_name(options.speaker) is None
        if voices and is_from_clips and "speaker_embedding" in options.supported:
            encoded |= _as_frames_and_embeddings(voices, options.speaker_embedding)
        elif voices:
            encoded["speaker"] = voices
        return {name: value for name, value in encoded.items() if value is not None}

    def previous_takes(self, takes: Any) -> tuple[Voice, ...]:
        """Return earlier takes, each as its text and its frames."""
        return tuple(map(self._previous_take, as_list(takes)))

    def _without_built_in_name(self, speaker: Any) -> Any:
        """Return `speaker`, or the voices for a built-in name, or None if the name needs none."""
        family = self._family
        if not isinstance(family, SupportsBuiltInVoices):
            return speaker
        if is_name(speaker) and family.has_voice(speaker):
            return family.built_in_voices(speaker) or None
        return speaker

    def _within_limit(self, sources: list[Any]) -> list[Any]:
        family = self._family
        if len(sources) > family.max_voices:
            raise InputError(f"{family.name} takes {family.max_voices} reference(s) at most")
        return sources

    def _previous_take(self, take: Any) -> Voice:
        if isinstance(take, Speech):
            take = {"text": take.text, "frames": take.frames}
        if not isinstance(take, Mapping):
            voice = self._load_voice(take)
        elif set(take) == {"text", "frames"}:
            (voice,) = self._from_frames([take["frames"]], [_transcript(take["text"])])
        elif set(take) == {"text", "audio"}:
            (voice,) = self._from_clips([take["audio"]], [_transcript(take["text"])])
        else:
            raise InputError("each of previous_takes has a text, and either audio or frames")
        check_text(voice.text, "text of a previous take")
        return voice

    def _load_voice(self, speaker: Any) -> Voice:
        if not isinstance(speaker, Voice | Mapping | str | os.PathLike):
            raise InputError(
                f"speaker should be a Voice or a voice file, not {type(speaker).__name__}"
            )
        voice = speaker if isinstance(speaker, Voice) else load_voice(speaker)
        if voice.family != self._family.name:
            raise InputError(
                f"the speaker was made for {voice.family}, not for {self._family.name}"
            )
        if voice.frames.size or voice.embeddings is None:
            checked_frames(voice.frames, self._family.config.codec, "the speaker's frames")
        return voice

    def _from_frames(self, tables: list[Any], texts: list[str]) -> tuple[Voice, ...]:
        family = self._family
        texts = ["".join(texts)] if len(tables) == 1 else _one_text_each(texts, len(tables))
        return tuple(
            Voice(family.name, checked_frames(table, family.config.codec, "ref_frames"), text)
            for table, text in zip(tables, texts, strict=True)
        )

    def _from_clips(
        self, clips: list[Any], texts: list[str], words: Any = None, has_embedding: bool = False
    ) -> tuple[Voice, ...]:
        if not clips:
            return ()
        max_seconds = require(self._family, SupportsCloning).max_reference_seconds
        texts = _one_text_each(texts, len(clips))
        if isinstance(words, str | os.PathLike):
            words = read_json(words)
        references = []
        for clip, text in zip(clips, texts, strict=True):
            samples, rate = read_clip(clip, max_seconds)
            references.append(Reference(samples, rate, text, words, has_embedding))
        return self._encode(references)

    @cachedmethod(lambda self: self._cache, key=_references_key, lock=lambda self: self._lock)
    def _encode(self, references: Sequence[Reference]) -> tuple[Voice, ...]:
        return require(self._family, SupportsCloning).encode_voices(references, self._load_network)


def _as_frames_and_embeddings(voices: Sequence[Voice], speaker_embedding: Any) -> Options:
    """Return the options that give `voices`, and leave `speaker` free for a name."""
    if speaker_embedding is None:
        speaker_embedding = voices[0].embeddings  # a family that has them joins its clips into one
    options: Options = {"speaker_embedding": speaker_embedding}
    if voices[0].frames.size:
        options["ref_frames"] = [voice.frames for voice in voices]
        options["ref_text"] = [voice.text for voice in voices]
    return options


def _as_tables(frames: Any) -> list[Any]:
    """Return a list of `[T, codebooks]` tables. One table may itself be a list of lists."""
    try:
        is_several = isinstance(frames, list | tuple) and np.ndim(frames[0]) == 2
    except (IndexError, ValueError):  # empty or ragged, which `checked_frames` reports
        is_several = False
    return list(frames) if is_several else [frames]


def _one_text_each(texts: list[str], count: int) -> list[str]:
    """Return a transcript for each of `count` references. A lone one goes with the first."""
    if len(texts) not in (1, count):
        raise InputError(f"there are {len(texts)} transcripts for {count} clips")
    return texts + [""] * (count - len(texts))


def _transcript(text: Any) -> str:
    """Return a checked transcript, or "" for one that is missing or blank."""
    is_blank = text is None or (isinstance(text, str) and not text.strip())
    return "" if is_blank else check_text(text, "ref_text")
