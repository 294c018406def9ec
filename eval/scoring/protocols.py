"""Named rules for turning texts and transcripts into error rates."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from audex_jax.common.errors import InputError
from audex_jax.text import error_rates
from audex_jax.text.splitting import spoken_size
from eval.records import Utterance
from eval.scoring.spoken import as_spoken

Averaging = Literal["pooled", "mean"]
KANA_AND_HAN = "\u3040-\u30ff\u3400-\u9fff"
EDIT_KINDS = ("substitutions", "deletions", "insertions")
UNITS = {"cer": "char", "wer": "word"}
COUNT_NAMES = [unit + end for unit in UNITS.values() for end in ("s", "_edits")]
COUNT_NAMES += [f"{unit}_{kind}" for unit in UNITS.values() for kind in EDIT_KINDS]

JUDGE_LOOP, NO_REFERENCE = "judge_loop", "no_reference"
# Ordinary speech has about 15 characters in a second.
MOST_CHARS_PER_SECOND, SPARE_CHARS = 30, 20


def is_loop(text: str, transcript: str, seconds: float) -> bool:
    """Whether a transcript is longer than both the text and what the audio could hold."""
    limit = max(MOST_CHARS_PER_SECOND * seconds, spoken_size(text) + SPARE_CHARS)
    return spoken_size(transcript) > limit


@dataclass(frozen=True)
class Protocol:
    name: str
    normalise: Callable[[str, str], str]  # from a text and its language
    averaging: Averaging = "pooled"
    # Upstream's Audex gate fails on any excess of guided over unguided, and on any empty audio.
    is_strict: bool = False
    caps_loops: bool = False  # the protocols that copy an upstream count every insertion

    def words(self, text: str, language: str) -> list[str]:
        normal = self.normalise(text, language)
        if self.name == "seed-tts-eval":
            return list("".join(normal.split())) if language == "zh" else normal.split()
        if self.name == "whisper":  # which splits at spaces, though Chinese has none
            return re.findall(f"[{KANA_AND_HAN}]|[^\\s{KANA_AND_HAN}]+", normal)
        return error_rates.words_of(normal)

    def metrics(
        self, text: str, transcript: str, language: str, is_capped: bool = False
    ) -> dict[str, float]:
        """Both error rates, with the counts behind them."""
        pair = (text, transcript)
        characters = error_rates.character_edits(*(self.normalise(x, language) for x in pair))
        words = error_rates.word_edits(*(self.words(x, language) for x in pair))
        if not characters.length:  # there is nothing to get wrong, so it stays out of the rates
            characters = words = error_rates.Edits()
        metrics: dict[str, float] = {}
        for (rate, unit), edits in zip(UNITS.items(), (characters, words), strict=True):
            edits = edits.capped() if is_capped else edits
            metrics |= {rate: edits.rate, f"{unit}_edits": edits.count, f"{unit}s": edits.length}
            metrics |= {f"{unit}_{kind}": getattr(edits, kind) for kind in EDIT_KINDS}
        return metrics

    def score(self, utterance: Utterance, language: str) -> None:
        """Set the utterance's error rates, and the flags that follow from its transcript."""
        text, transcript = utterance.text, utterance.transcript
        has_looped = is_loop(text, transcript, utterance.metrics["seconds"])
        rates = self.metrics(text, transcript, language, has_looped and self.caps_loops)
        others = {name: value for name, value in utterance.metrics.items() if name not in rates}
        utterance.metrics = rates | others
        flags = dict.fromkeys(utterance.flags, True)
        flags |= {JUDGE_LOOP: has_looped, NO_REFERENCE: not rates["chars"]}
        utterance.flags = [flag for flag, applies in flags.items() if applies]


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
        Protocol("default", error_rates.normalise, caps_loops=True),
        Protocol("spoken", as_spoken, caps_loops=True),
        Protocol("audex", _audex, is_strict=True),
        Protocol("seed-tts-eval", _seed_tts_eval, averaging="mean"),
        Protocol("whisper", _whisper),
    )
}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise InputError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]
