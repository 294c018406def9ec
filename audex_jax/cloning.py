"""From the options that name a voice to the voice itself."""

import os
from collections.abc import Mapping
from typing import Any

from audex_jax.engine.caching import BoundedCache, content_digest
from audex_jax.engine.decoding import checked_frames
from audex_jax.engine.options import VOICE_OPTIONS, Options
from audex_jax.errors import InputError
from audex_jax.families.base import Family, Loaded
from audex_jax.files import read_json
from audex_jax.text.splitting import check_text
from audex_jax.voice import Voice, load_voice

KEPT_VOICE_BYTES = 2**26


class Voices:
    """Encoded clips are kept by their samples, so a file that is edited is a new voice."""

    def __init__(self, family: Family[Any], loaded: Loaded) -> None:
        self._family, self._loaded = family, loaded
        self._kept: BoundedCache[Voice] = BoundedCache(KEPT_VOICE_BYTES, lambda voice: voice.frames)

    def clear(self) -> None:
        self._kept.clear()

    def named_by(self, options: Options) -> Voice | None:
        given = {name: options[name] for name in VOICE_OPTIONS if options.get(name) is not None}
        text = given.pop("ref_text", "")
        text = check_text(text, "ref_text") if not isinstance(text, str) or text.strip() else ""
        words = given.pop("ref_words", None)
        if isinstance(words, str | os.PathLike):
            words = read_json(words)
        if len(given) > 1:
            raise InputError(f"give only one of {' and '.join(given)}")
        if "ref_audio" in given:
            return self._from_clip(given["ref_audio"], text, words)
        if words is not None or (text and "ref_frames" not in given):
            raise InputError(
                f"{'ref_text' if text else 'ref_words'} describes ref_audio, which is missing"
            )
        if "ref_frames" in given:
            frames = checked_frames(given["ref_frames"], self._family.config.codec, "ref_frames")
            return Voice(self._family.name, frames, text)
        return self._stored(given["speaker"]) if given else None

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
        checked_frames(voice.frames, self._family.config.codec, "the speaker's codes")
        return voice

    def _from_clip(self, audio: Any, text: str, words: Any) -> Voice:
        family = self._family
        samples = family.read_clip(audio, family.max_reference_seconds)
        key = (content_digest(samples), text, repr(words))
        return self._kept.get(
            key, lambda: family.voice_from_clip(samples, text, words, self._loaded)
        )
