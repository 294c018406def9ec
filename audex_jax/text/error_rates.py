"""Counting the edits between a text and its transcript."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import regex

from audex_jax.common.languages import UNSPACED

if TYPE_CHECKING:
    from jiwer import CharacterOutput, WordOutput


@dataclass(frozen=True)
class Edits:
    """The edits that turn a reference into a transcript."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    @property
    def count(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    def capped(self) -> "Edits":
        """Return the edits without the insertions that take the rate above 1."""
        hits = self.length - self.substitutions - self.deletions
        return replace(self, insertions=min(self.insertions, hits))

    @property
    def rate(self) -> float:
        """The error rate, which can pass 1. For an empty reference it is the count of edits."""
        return self.count / max(self.length, 1)


def normalise(text: str, language: str = "en") -> str:
    """Return the text in lower case, with each run of punctuation, symbols and spaces as one space.

    Combining marks stay, since they tell words apart in Hindi and Thai.
    """
    if language in ("zh", "yue"):
        text = simplified(text)
    text = unicodedata.normalize("NFKC", text)
    if language in ("tr", "az"):
        text = text.replace("I", "ı")
    text = unicodedata.normalize("NFC", text.replace("İ", "i").casefold())

    characters = []
    for character in text:
        category = unicodedata.category(character)
        if category[0] in "LMN":  # letters, marks and numbers
            characters.append(character)
        elif category != "Cf":  # an invisible one, such as a joiner, does not part words
            characters.append(" ")
    text = " ".join("".join(characters).split())
    return re.sub(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])", "", text)


def words_of(text: str) -> list[str]:
    """Split the text at spaces. In a script without spaces, each grapheme counts as a word."""
    return regex.findall(rf"(?=[{UNSPACED}])\X|[^\s{UNSPACED}]+", text)


def simplified(text: str) -> str:
    """Convert Chinese to the simplified script, since Whisper writes either as it pleases."""
    return _to_simplified().convert(text)


@cache
def _to_simplified() -> Any:
    import opencc

    return opencc.OpenCC("t2s")


def character_edits(reference: str, hypothesis: str) -> Edits:
    import jiwer

    return _edits(jiwer.process_characters(reference, hypothesis))


def word_edits(reference: list[str], hypothesis: list[str]) -> Edits:
    import jiwer

    return _edits(jiwer.process_words(" ".join(reference), " ".join(hypothesis)))


def cer(text: str, transcript: str, language: str = "en") -> float:
    """The character error rate of `transcript` against `text`, under the default protocol."""
    return character_edits(normalise(text, language), normalise(transcript, language)).rate


def wer(text: str, transcript: str, language: str = "en") -> float:
    """The word error rate of `transcript` against `text`, under the default protocol."""
    reference = words_of(normalise(text, language))
    hypothesis = words_of(normalise(transcript, language))
    return word_edits(reference, hypothesis).rate


def _edits(counts: "CharacterOutput | WordOutput") -> Edits:
    length = counts.hits + counts.substitutions + counts.deletions
    return Edits(counts.substitutions, counts.deletions, counts.insertions, length)
