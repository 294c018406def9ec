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
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    @property
    def count(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    def capped(self) -> "Edits":
        """Without the insertions that take the rate above 1."""
        hits = self.length - self.substitutions - self.deletions
        return replace(self, insertions=min(self.insertions, hits))

    @property
    def rate(self) -> float:
        """Can pass 1. Against an empty reference it is the number of insertions."""
        return self.count / max(self.length, 1)


def normalise(text: str, language: str = "en") -> str:
    """Lower case, with each run of punctuation, symbols and spaces as one space.

    Combining marks stay, since they tell words apart in Hindi and Thai.
    """
    text = unicodedata.normalize("NFKC", simplified(text) if language in ("zh", "yue") else text)
    text = text.replace("I", "ı") if language in ("tr", "az") else text
    text = unicodedata.normalize("NFC", text.replace("İ", "i").casefold())
    kinds = ((character, unicodedata.category(character)) for character in text)
    kept = (character if kind[0] in "LMN" else " " for character, kind in kinds if kind != "Cf")
    return re.sub(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])", "", " ".join("".join(kept).split()))


def words_of(text: str) -> list[str]:
    """Words between spaces. In a script without spaces, each grapheme counts as one."""
    return regex.findall(rf"(?=[{UNSPACED}])\X|[^\s{UNSPACED}]+", text)


def simplified(text: str) -> str:
    """Whisper writes Chinese in either script as it pleases."""
    return _to_simplified().convert(text)


@cache
def _to_simplified() -> Any:
    import opencc

    return opencc.OpenCC("t2s")


def character_edits(reference: str, heard: str) -> Edits:
    import jiwer

    return _edits(jiwer.process_characters(reference, heard))


def word_edits(reference: list[str], heard: list[str]) -> Edits:
    import jiwer

    return _edits(jiwer.process_words(" ".join(reference), " ".join(heard)))


def cer(text: str, transcript: str, language: str = "en") -> float:
    """The character error rate of `transcript` against `text`, under the default protocol."""
    return character_edits(normalise(text, language), normalise(transcript, language)).rate


def wer(text: str, transcript: str, language: str = "en") -> float:
    """The word error rate of `transcript` against `text`, under the default protocol."""
    return word_edits(*(words_of(normalise(own, language)) for own in (text, transcript))).rate


def _edits(counts: "CharacterOutput | WordOutput") -> Edits:
    length = counts.hits + counts.substitutions + counts.deletions
    return Edits(counts.substitutions, counts.deletions, counts.insertions, length)
