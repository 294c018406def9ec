"""Named rules for turning texts and transcripts into error rates."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from audex_jax.common.errors import InputError
from audex_jax.text import error_rates
from audex_jax.text.spoken import normalise_spoken

Averaging = Literal["pooled", "mean"]
KANA_AND_HAN = "\u3040-\u30ff\u3400-\u9fff"
EDIT_KINDS = ("substitutions", "deletions", "insertions")
UNITS = {"cer": "char", "wer": "word"}  # what each error rate counts
# The counts that stand beside the error rates in an utterance's metrics.
COUNT_NAMES = [
    *(f"{unit}s" for unit in UNITS.values()),
    *(f"{unit}_{kind}" for unit in UNITS.values() for kind in ("edits", *EDIT_KINDS)),
]


@dataclass(frozen=True)
class ScoringProtocol:
    """How texts are normalised before they are compared, and how errors are averaged."""

    name: str
    normalise: Callable[[str, str], str]  # from a text and its language
    averaging: Averaging = "pooled"
    # Upstream's Audex gate fails on any excess of guided over unguided, and on any empty audio.
    is_strict: bool = False
    caps_loops: bool = False  # the protocols that copy an upstream count every insertion

    def words(self, text: str, language: str) -> list[str]:
        """The words of the normalised text."""
        normalised = self.normalise(text, language)
        if self.name == "seed-tts-eval":
            words = normalised.split()
            return list("".join(words)) if language == "zh" else words
        if self.name == "whisper":  # which splits at spaces, though Chinese has none
            return re.findall(f"[{KANA_AND_HAN}]|[^\\s{KANA_AND_HAN}]+", normalised)
        return error_rates.words_of(normalised)

    def metrics(
        self, text: str, transcript: str, language: str, is_capped: bool = False
    ) -> dict[str, float]:
        """Both error rates, with the counts behind them. A capped rate is at most 100%."""
        character_edits = error_rates.character_edits(
            self.normalise(text, language), self.normalise(transcript, language)
        )
        word_edits = error_rates.word_edits(
            self.words(text, language), self.words(transcript, language)
        )
        if not character_edits.length:  # there is nothing to get wrong, so it stays out of rates
            character_edits = word_edits = error_rates.Edits()

        metrics: dict[str, float] = {}
        for rate_name, edits in (("cer", character_edits), ("wer", word_edits)):
            if is_capped:
                edits = edits.capped()
            unit = UNITS[rate_name]
            metrics[rate_name] = edits.rate
            metrics[f"{unit}_edits"] = edits.count
            metrics[f"{unit}s"] = edits.length
            for kind in EDIT_KINDS:
                metrics[f"{unit}_{kind}"] = getattr(edits, kind)
        return metrics


def _normalise_audex(text: str, language: str) -> str:
    """Turn punctuation into a space. It counts, and so does the space that follows it."""
    if language != "en":  # upstream's rule would erase another script, and find no error in it
        return error_rates.normalise(text, language)
    return re.sub("[^a-z0-9 ]+", " ", text.lower()).strip()


def _normalise_seed_tts_eval(text: str, language: str) -> str:
    """Delete all punctuation but the apostrophe, so that hyphenated words fuse."""
    from zhon import hanzi

    marks = set(string.punctuation + hanzi.punctuation) - {"'"}
    text = "".join(character for character in text if character not in marks)
    text = text.replace("  ", " ")
    return error_rates.simplified(text) if language == "zh" else text.lower()


def _normalise_whisper(text: str, language: str) -> str:
    normalizer = _whisper_normalizer(is_english=language == "en")
    return normalizer(text).strip()


@cache
def _whisper_normalizer(is_english: bool) -> Callable[[str], str]:
    from whisper_normalizer import basic, english

    if is_english:
        return english.EnglishTextNormalizer()
    return basic.BasicTextNormalizer(preserve_marks=True)


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        ScoringProtocol("default", error_rates.normalise, caps_loops=True),
        ScoringProtocol("spoken", normalise_spoken, caps_loops=True),
        ScoringProtocol("audex", _normalise_audex, is_strict=True),
        ScoringProtocol("seed-tts-eval", _normalise_seed_tts_eval, averaging="mean"),
        ScoringProtocol("whisper", _normalise_whisper),
    )
}


def protocol_named(name: str) -> ScoringProtocol:
    if not isinstance(name, str) or name not in PROTOCOLS:
        raise InputError(f"unknown protocol {name!r:.40}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]
