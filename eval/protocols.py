"""Named rules for turning texts and transcripts into error rates."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from audex_jax.common.errors import InputError
from audex_jax.text import error_rates
from eval.spoken import as_spoken

Averaging = Literal["pooled", "mean"]
KANA_AND_HAN = "\u3040-\u30ff\u3400-\u9fff"


@dataclass(frozen=True)
class Protocol:
    name: str
    normalise: Callable[[str, str], str]  # from a text and its language
    averaging: Averaging = "pooled"
    # Upstream's Audex gate fails on any excess of guided over unguided, and on any empty audio.
    is_strict: bool = False

    def words(self, text: str, language: str) -> list[str]:
        normal = self.normalise(text, language)
        if self.name == "seed-tts-eval":
            return list("".join(normal.split())) if language == "zh" else normal.split()
        if self.name == "whisper":  # which splits at spaces, though Chinese has none
            return re.findall(f"[{KANA_AND_HAN}]|[^\\s{KANA_AND_HAN}]+", normal)
        return error_rates.words_of(normal)

    def metrics(self, text: str, transcript: str, language: str) -> dict[str, float]:
        pair = (text, transcript)
        characters = error_rates.character_edits(*(self.normalise(x, language) for x in pair))
        words = error_rates.word_edits(*(self.words(x, language) for x in pair))
        if not characters.length:  # there is nothing to get wrong, so it stays out of the rates
            characters = words = error_rates.Edits(0, 0)
        return {
            "cer": characters.rate,
            "wer": words.rate,
            "char_edits": characters.count,
            "chars": characters.length,
            "word_edits": words.count,
            "words": words.length,
        }


def _audex(text: str, language: str) -> str:
    """Punctuation becomes a space beside the space that follows it, and both count."""
    if language != "en":  # upstream's rule would erase another script, and find no error in it
        return error_rates.normalise(text, language)
    return re.sub("[^a-z0-9 ]+", " ", text.lower()).strip()


def _seed_tts_eval(text: str, language: str) -> str:
    """Punctuation but the apostrophe is deleted, so hyphenated words fuse."""
    from zhon import hanzi

    marks = set(string.punctuation + hanzi.punctuation) - {"'"}
    text = "".join(character for character in text if character not in marks).replace("  ", " ")
    return error_rates.simplified(text) if language == "zh" else text.lower()


def _whisper(text: str, language: str) -> str:
    return _whisper_normalizer(language == "en")(text).strip()


@cache
def _whisper_normalizer(is_english: bool) -> Callable[[str], str]:
    from whisper_normalizer import basic, english

    if is_english:
        return english.EnglishTextNormalizer()
    return basic.BasicTextNormalizer(preserve_marks=True)


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("default", error_rates.normalise),
        Protocol("spoken", as_spoken),
        Protocol("audex", _audex, is_strict=True),
        Protocol("seed-tts-eval", _seed_tts_eval, averaging="mean"),
        Protocol("whisper", _whisper),
    )
}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise InputError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]
