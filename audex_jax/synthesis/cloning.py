"""From the options that name a voice to the voice itself."""

import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from audex_jax.audio.clips import read_clip
from audex_jax.audio.frames import checked_frames
from audex_jax.common.caching import BoundedCache, content_digest
from audex_jax.common.errors import InputError
from audex_jax.common.text_files import read_json
from audex_jax.data.voices import Voice, is_name, load_voice
from audex_jax.families.base import Family, Loaded, Reference
from audex_jax.options.schema import Options
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text

KEPT_VOICE_BYTES = 2**26
SOURCES = ("speaker", "ref_audio", "ref_frames")


def several(value: Any) -> list[Any]:
    """A list of clips, voices or transcripts. `(array, sample_rate)` is one clip."""
    if not isinstance(value, list | tuple) or any(isinstance(item, Number) for item in value):
        return [value]
    return list(value)


class VoiceEncoder:
    """Encoded clips are kept by their samples, so a file that is edited is a new voice."""

    def __init__(self, family: Family[Any], loaded: Loaded) -> None:
        self._family, self._loaded = family, loaded
        self._kept: BoundedCache[tuple[Voice, ...]] = BoundedCache(
            KEPT_VOICE_BYTES, lambda voices: [(voice.frames, voice.embeddings) for voice in voices]
        )

    def clear(self) -> None:
        self._kept.clear()

    def named_by(self, options: Options) -> tuple[Voice, ...]:
        family = self._family
        given = {name: options[name] for name in SOURCES if options.get(name) is not None}
        if is_name(name := given.get("speaker", "/")):
            if family.has_named_voices:
                del given["speaker"]
            elif name in family.published_voices:
                given["speaker"] = family.published_voices[name]()
        if len(given) > 1:
            raise InputError(f"give only one of {' and '.join(given)}")
        texts = [_transcript(text) for text in several(options.get("ref_text"))]
        if any(texts) and (not given or "speaker" in given):
            raise InputError("ref_text describes ref_audio, which is missing")
        if options.get("ref_words") is not None and "ref_audio" not in given:
            raise InputError("ref_words describes ref_audio, which is missing")
        if "ref_frames" in given:
            sources = _several_tables(given["ref_frames"])
        else:
            sources = several(*given.values()) if given else []
        if len(sources) > family.max_voices:
            raise InputError(f"{family.name} takes {family.max_voices} reference(s) at most")
        if "ref_frames" in given:
            return self._from_frames(sources, texts)
        if "ref_audio" in given and sources:
            return self._from_clips(sources, texts, options)
        return tuple(map(self._stored, sources))

    def takes(self, given: Any) -> tuple[Voice, ...]:
        """Earlier takes, each as its text and its frames."""
        return tuple(map(self._take, several(given)))

    def _take(self, take: Any) -> Voice:
        if isinstance(take, Speech):
            take = {"text": take.text, "frames": take.frames}
        if not isinstance(take, Mapping):
            voice = self._stored(take)
        elif set(take) == {"text", "frames"}:
            (voice,) = self._from_frames([take["frames"]], [_transcript(take["text"])])
        elif set(take) == {"text", "audio"}:
            (voice,) = self._from_clips([take["audio"]], [_transcript(take["text"])], {})
        else:
            raise InputError("each of previous_takes has a text, and either audio or frames")
        check_text(voice.text, "text of a previous take")
        return voice

    def _stored(self, speaker: Any) -> Voice:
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
        texts = ["".join(texts)] if len(tables) == 1 else _one_each(texts, len(tables))
        return tuple(
            Voice(family.name, checked_frames(table, family.config.codec, "ref_frames"), text)
            for table, text in zip(tables, texts, strict=True)
        )

    def _from_clips(
        self, clips: list[Any], texts: list[str], options: Options
    ) -> tuple[Voice, ...]:
        texts = _one_each(texts, len(clips))
        words = options.get("ref_words")
        if isinstance(words, str | os.PathLike):
            words = read_json(words)
        has_embedding = options.get("speaker_embedding") is not None
        audio = [read_clip(clip, self._family.max_reference_seconds) for clip in clips]
        references = [
            Reference(samples, rate, text, words, has_embedding)
            for (samples, rate), text in zip(audio, texts, strict=True)
        ]
        key = (content_digest(audio), *texts, repr(words), has_embedding)
        return self._kept.get(key, lambda: self._family.voices_from(references, self._loaded))


def _several_tables(frames: Any) -> list[Any]:
    """A list of `[T, codebooks]` tables. One table may itself be a list of lists."""
    try:
        is_several = isinstance(frames, list | tuple) and np.ndim(frames[0]) == 2
    except (IndexError, ValueError):  # empty or ragged, which `checked_frames` reports
        is_several = False
    return list(frames) if is_several else [frames]


def _one_each(texts: list[str], count: int) -> list[str]:
    """A lone transcript goes with the first reference."""
    if len(texts) not in (1, count):
        raise InputError(f"there are {len(texts)} transcripts for {count} clips")
    return texts + [""] * (count - len(texts))


def _transcript(text: Any) -> str:
    """A blank transcript is no transcript."""
    is_blank = text is None or (isinstance(text, str) and not text.strip())
    return "" if is_blank else check_text(text, "ref_text")
