"""Finding the characters that would be spoken, but that a tokenizer leaves out."""

import unicodedata
from functools import lru_cache

import regex
from tokenizers import Tokenizer

# What changes the words if it is lost. Quotes, brackets, dashes, bullets and emoji do not.
SPOKEN = regex.compile(
    r"""
      [\p{L}--\p{Lm}] | [\p{N}\p{Sc}]  # modifier letters mostly stand for apostrophes
    | [%‰&@°℃℉§№％＆＠]
    | [\p{Sm}--[<>|~\p{Block=Arrows}]]  # without those that mark text up
    | (?<=\d\ ?) [<>*^] (?=\ ?\d)  # which between numbers are operators
    | (?<=\w\ ?) < (?=\ ?\.?\d) | (?<=\w\ ) > (?=\ ?\.?\d)  # as in p<0.05
    | (?<![^\s(:"“]) [-–\#] (?=[\p{Sc}.]?\d)  # as in -5, -$5 and #1
    """,
    regex.VERBOSE | regex.VERSION1,
)
SPACE_MARKS = " ▁Ġ"  # how vocabularies write a space
CONTEXT_CHARS = 32  # on each side of a symbol, within which a normaliser may spell it out
CACHED_CHARACTERS = 16_384
OTHER_ALPHABETS = "ßяλبאक中あ한"  # a letter from each


class Coverage:
    """Which characters a tokenizer keeps. It tries each character once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._unknown_token = getattr(tokenizer.model, "unk_token", None)
        self._is_kept = lru_cache(CACHED_CHARACTERS)(self._has_token)

    @property
    def has_only_english_letters(self) -> bool:
        return not any(map(self._is_kept, OTHER_ALPHABETS))

    def find_lost(self, text: str) -> list[str]:
        """Return the spoken characters that the tokens of `text` would lack, each of them once."""
        doubtful = {char for char in set(text) if not char.isspace() and not self._is_kept(char)}
        if not doubtful:
            return []
        lost = []
        for match in SPOKEN.finditer(text):
            character = match[0]
            if character in doubtful and not self._is_spelt_out(text, match.start()):
                lost.append(character)
                doubtful.remove(character)
        return lost

    def _has_token(self, character: str) -> bool:
        tokens = self._tokens(character)
        if self._unknown_token in tokens:
            return False
        if (opposite := _without_negation(character)) and tokens == self._tokens(opposite):
            return False
        return any(token.strip(SPACE_MARKS) for token in tokens)

    def _is_spelt_out(self, text: str, position: int) -> bool:
        """Whether a symbol without a token has an effect here, as `$` may before a number."""
        character = text[position]
        if character.isalnum() or _without_negation(character):
            return False
        before = text[max(position - CONTEXT_CHARS, 0) : position]
        after = text[position + 1 : position + 1 + CONTEXT_CHARS]
        tokens = self._tokens(before + character + after)
        if_dropped = (self._tokens(before + after), self._tokens(f"{before} {after}"))
        return self._unknown_token not in tokens and tokens not in if_dropped

    def _tokens(self, text: str) -> list[str]:
        return self._tokenizer.encode(text, add_special_tokens=False).tokens


def _without_negation(character: str) -> str | None:
    """Return `=` for `≠`, and so on, which is what a normaliser that strips accents leaves."""
    parts = unicodedata.normalize("NFD", character)
    return parts[0] if parts[1:] == "\N{COMBINING LONG SOLIDUS OVERLAY}" else None
