"""Cutting long text into pieces that a model can speak, at the most natural places."""

import re
from collections.abc import Iterator

from audex_jax.common.errors import InputError

DENSE_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
ABBREVIATION = re.compile(
    r"(?:\b(?:Mrs?|Ms|Dr|Prof|Sr|Jr|St|Mt|Ft|Gen|Gov|Sen|Rep|Rev|Hon|Capt|Col|Lt|Sgt|Inc|Ltd|Co"
    r"|Corp|Ave|Blvd|Rd|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec|Nos?|Figs?|Vol|vs|etc|approx|cf|al)"
    r"|\b[A-HJ-Z]|\.[A-Za-z]|\bPh\.D|(?:^|\n)\s*\d{1,2})\.\s*\Z"
)
CLOSERS = "\"'”’»)\\]」』）"
# From the best place for a cut to the worst. A cut falls at the end of a match.
BOUNDARIES = tuple(
    re.compile(pattern)
    for pattern in (
        rf"[.!?…।؟][{CLOSERS}]*\s+(?![\sa-z])|[。！？]+[{CLOSERS}]*\s*|\n[^\S\n]*\n\s*",
        rf"[,;:.!?—–][{CLOSERS}]*\s+|[，、；：]\s*|\n\s*",
        r"[^\S\u00a0\u202f]+",
        r"<\|[^|<>]{1,60}\|>|\d[\d.,:/]{0,30}\d|[A-Za-z]{1,30}|(?s:.)",
    )
)


def has_words(text: str) -> bool:
    return any(character.isalnum() for character in re.sub(r"<\|\w+:\w+\|>", "", text))


def check_text(text: object, what: str = "text") -> str:
    if not isinstance(text, str):
        raise InputError(f"the {what} should be a string, not {type(text).__name__}")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"the {what} is not valid Unicode")
    if not has_words(text):
        raise InputError(f"the {what} is blank: it has no letter or digit")
    return text


def spoken_size(text: str) -> int:
    """A length in English characters. A digit or a syllabic sign takes longer to say."""
    return len(text) + 3 * len(re.findall(rf"[\d{DENSE_SCRIPTS}]", text))


def split_text(text: str, size: int, keep_whole: re.Pattern[str] | None = None) -> list[str]:
    """Pieces of about `size` at most, which together hold every character but outer spaces."""
    if spoken_size(text) <= size:
        return [text]
    pieces: list[str] = []
    for piece in _pack(text, size, 0, keep_whole):
        if pieces and not (has_words(piece) and has_words(pieces[-1])):
            pieces[-1] += piece  # marks alone cannot be spoken
        else:
            pieces.append(piece)
    return [piece.strip() for piece in pieces]


def with_speakers(pieces: list[str], tag: re.Pattern[str]) -> list[str]:
    """Each piece opening with the tag of whoever was speaking, and none ending in a tag."""
    latest, tagged = "", []
    for piece in pieces:
        opening = "" if tag.match(piece.lstrip()) else latest
        latest = [latest, *tag.findall(piece)][-1]
        tagged.append(re.sub(rf"\s*(?:{tag.pattern})\s*\Z", "", opening + piece))
    return [piece for piece in tagged if piece]


def _pack(text: str, size: int, level: int, keep_whole: re.Pattern[str] | None) -> Iterator[str]:
    piece = ""
    for part in _cut(text, BOUNDARIES[level], keep_whole):
        if piece and spoken_size(piece + part.rstrip()) > size:
            yield piece
            piece = ""
        if spoken_size(part.rstrip()) > size and level + 1 < len(BOUNDARIES):
            *whole, part = _pack(part, size, level + 1, keep_whole)
            yield from whole
        piece += part
    yield piece


def _cut(text: str, boundary: re.Pattern[str], keep_whole: re.Pattern[str] | None) -> Iterator[str]:
    spans = (match.span() for match in keep_whole.finditer(text)) if keep_whole else ()
    inside = {place for first, end in spans for place in range(first + 1, end)}
    start = 0
    for match in boundary.finditer(text):
        end = match.end()
        is_abbreviation = end - start <= 200 and ABBREVIATION.search(text, max(end - 16, 0), end)
        if end not in inside and not is_abbreviation:
            yield text[start:end]
            start = end
    if start < len(text):
        yield text[start:]
